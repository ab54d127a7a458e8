"""How a run is doing: metrics, TensorBoard, validation and alarms."""

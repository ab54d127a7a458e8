"""What happens on the device: the step, the optimizers and their schedule."""

"""From the bytes of a photograph to the pixels that a net takes."""

"""TFLite networks. Needs the `tflite` extra."""

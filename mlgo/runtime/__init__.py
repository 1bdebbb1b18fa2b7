"""What an application calls: the predictor, its tuner and `matmul`.

Answering from trees needs only the standard library. Whatever touches a device is imported on first use.
"""

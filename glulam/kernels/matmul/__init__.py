"""The linear map, with its bias, activation and the next quantization as the epilogue."""

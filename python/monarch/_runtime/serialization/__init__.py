"""These modules turn the values of messages into pickles and out-of-band buffers."""

"""The sweep loop, result cache and controls that design studies and function-vector studies share."""

"""Which types ONNX Runtime runs, and on which devices it runs them quickly."""



PACKED_BITS = {"Q4_0": 4, "Q8_0": 8}
"""The types whose codes `MatMulNBits` holds exactly."""
INTEGER = ("W8A8", "W8A8_R")
RUNNABLE = (*INTEGER, *PACKED_BITS, "F32")

from calib.contracts.opening import UnknownFormatError, detect_format

__all__ = ["UnknownFormatError", "detect_format"]

"""Taking a policy elsewhere: into an ONNX file, a C header, a video or a window.

This package cannot be called `export`: importing it would hide the function `fastrl.export`.
"""

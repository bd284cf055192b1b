"""The errors that kernels leave for the host: `Fault` of csrc/cuda/sampler.h."""

import struct

FAULT = struct.Struct("qqqd")  # Its kind, which is 0 if there is none; position; id; value.

_UNWRITTEN = ". That update_priorities wrote nothing"
_UNFILLED = ". That sample left its batch as it was"
_MESSAGES = (
    "priorities[{position}] is {value:g}; expected a finite float32 >= 0" + _UNWRITTEN,
    "priorities[{position}] is {value:g}, which overflows at this alpha" + _UNWRITTEN,
    "ids[{position}] is {id}; expected an id from sample()" + _UNWRITTEN,
    "ids[{position}] is {id}, whose n-step window is not complete; expected an id from sample()"
    + _UNWRITTEN,
    "cannot sample: every priority is zero; use eps > 0" + _UNFILLED,
    "beta is {value:g}; expected a finite number from 0 to 1" + _UNFILLED,
)


def describe(fault: bytes) -> str | None:
    kind, position, id_, value = FAULT.unpack(fault)
    return _MESSAGES[kind - 1].format(position=position, id=id_, value=value) if kind else None

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Indices: TypeAlias = NDArray[np.int32]

# engine
MAX_TASKS: int

def simulate(
    duration: _Floats, resource: _Indices, edge_src: _Indices, edge_dst: _Indices, trace: bool
) -> tuple[_Floats, _Floats, float, _Indices]: ...
def watermark(
    task: _Indices, device: _Indices, bytes: _Floats, start: _Floats, finish: _Floats, devices: int
) -> tuple[_Indices, _Floats, _Floats, _Floats]: ...

import numpy as np
from numpy.typing import NDArray

# shuffle.c
def permute(key: int, out: NDArray[np.uint32], /) -> None: ...

# framing.c

# example.c

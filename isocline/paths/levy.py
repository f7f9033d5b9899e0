"""What a Brownian path gives for an interval: its increment, and perhaps its Lévy areas.

Foster, Lyons & Oberhauser (2020), An optimal polynomial approximation of Brownian motion, SIAM J.
Numer. Anal. 58, 1393-1421.
"""

from typing import Any

import equinox as eqx
from jaxtyping import PyTree


class AbstractBrownianIncrement(eqx.Module):
    """Has the length `dt` of an interval, and the change `W` of the path over it."""

    dt: eqx.AbstractVar[Any]
    W: eqx.AbstractVar[PyTree]


class AbstractSpaceTimeLevyArea(AbstractBrownianIncrement):
    """Also has the space-time Lévy area `H`."""

    H: eqx.AbstractVar[PyTree]


class AbstractSpaceTimeTimeLevyArea(AbstractSpaceTimeLevyArea):
    """Also has the space-time-time Lévy area `K`."""

    K: eqx.AbstractVar[PyTree]


class BrownianIncrement(AbstractBrownianIncrement):
    """The change `W` of a Brownian path over a time `dt`. Its variance is `dt`."""

    dt: Any
    W: PyTree


class SpaceTimeLevyArea(AbstractSpaceTimeLevyArea):
    """The change `W`, and the mean height `H` of the path above its chord.

    `H` is independent of `W`, and has variance `dt / 12`.
    """

    dt: Any
    W: PyTree
    H: PyTree


class SpaceTimeTimeLevyArea(AbstractSpaceTimeTimeLevyArea):
    """`W`, `H`, and the mean `K` of that height times `1/2 - x`, at the share `x` of the interval.

    `K` is independent of the others, and has variance `dt / 720`.
    """

    dt: Any
    W: PyTree
    H: PyTree
    K: PyTree


# By the number of moments that they hold.
LEVY_AREAS = BrownianIncrement, SpaceTimeLevyArea, SpaceTimeTimeLevyArea

"""Pictures of solutions and analyses. They need matplotlib: `pip install "isocline[plot]"`.

Each function draws on the axes `ax`, or on a new figure's, and returns them. A component of the
state is given by its index among the flattened leaves, or by its label, such as `"prey"`.
"""

from .branches import bifurcation_diagram
from .portraits import phase_portrait
from .solutions import step_sizes, trajectories
from .spectra import eigenvalues

__all__ = ["bifurcation_diagram", "eigenvalues", "phase_portrait", "step_sizes", "trajectories"]

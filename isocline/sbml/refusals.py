"""Why a file cannot be loaded."""


class InvalidSBML(ValueError):
    """The file is not valid SBML, or it passes one of the limits on the size of formulas."""


class UnsupportedSBML(NotImplementedError, ValueError):
    """The model needs a feature that Isocline does not have. The message names it."""

"""From the arguments of `diffeqsolve` to an `Integrator`."""

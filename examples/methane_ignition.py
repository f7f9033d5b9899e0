"""The ignition delay of methane in air, and its sensitivity to all 325 reactions of GRI-Mech 3.0.

The mechanism is read from the `cantera` package, which also checks the answers. The equations are
those of an adiabatic ideal gas at constant pressure: Kee, Coltrin & Glarborg, Chemically Reacting
Flow. The state is the temperature and the 53 mass fractions.
"""

import cantera
import jax
import jax.numpy as jnp
import numpy as np

import isocline

R = cantera.gas_constant
START = 1400.0, cantera.one_atm, "CH4:1, O2:2, N2:7.52"
RISE, END = 400.0, 1.0  # it has ignited once it is this much hotter, and does so before this time


def reactor(gas):
    """The vector field. It closes over the mechanism, so that the zeros in its tables are seen."""
    reactions, weights, pressure = gas.reactions(), gas.molecular_weights, gas.P
    net = gas.product_stoich_coeffs - gas.reactant_stoich_coeffs
    reactants, products = map(molecules, (gas.reactant_stoich_coeffs, gas.product_stoich_coeffs))
    is_reversible = np.array([own.reversible for own in reactions])
    nasa = np.array([own.thermo.coeffs for own in gas.species()]).T

    kinds = [own.reaction_type for own in reactions]
    three_body = np.flatnonzero([kind.startswith("three-body") for kind in kinds])
    falloff = np.flatnonzero([kind.startswith("falloff") for kind in kinds])
    high = arrhenius([getattr(own.rate, "high_rate", own.rate) for own in reactions])
    low = arrhenius([reactions[i].rate.low_rate for i in falloff])
    # Lindemann's form is Troe's with a centre of 1.
    troe = [list(reactions[i].rate.falloff_coeffs) or [1, 1, np.inf, np.inf] for i in falloff]
    alpha, (slow, fast, last) = np.array(troe)[:, 0], np.array(troe)[:, 1:].T
    has_last, last = np.isfinite(last), np.nan_to_num(last, posinf=0)
    colliders = [
        np.array([[reactions[i].third_body.efficiency(s) for s in gas.species_names] for i in own])
        for own in (three_body, falloff)
    ]

    def field(t, state, multipliers):
        T, Y = state
        density = pressure / (R * T * jnp.sum(Y / weights))
        C = density * Y / weights

        a = jnp.where(T > nasa[0], nasa[1:8], nasa[8:])
        cp = a[0] + T * (a[1] + T * (a[2] + T * (a[3] + T * a[4])))  # over R
        h = a[0] + T * (a[1] / 2 + T * (a[2] / 3 + T * (a[3] / 4 + T * a[4] / 5))) + a[5] / T
        s = a[0] * jnp.log(T) + T * (a[1] + T * (a[2] / 2 + T * (a[3] / 3 + T * a[4] / 4))) + a[6]

        k = high(T)
        reduced = low(T) * (colliders[1] @ C) / k[falloff]
        centre = (1 - alpha) * jnp.exp(-T / slow) + alpha * jnp.exp(-T / fast)
        centre = jnp.log10(centre + has_last * jnp.exp(-last / T))
        x = jnp.log10(reduced) - 0.4 - 0.67 * centre
        broadening = 10 ** (centre / (1 + (x / (0.75 - 1.27 * centre - 0.14 * x)) ** 2))
        k = k.at[falloff].set(k[falloff] * broadening * reduced / (1 + reduced))
        k = k.at[three_body].set(k[three_body] * (colliders[0] @ C))

        potentials = h - s - jnp.log(gas.reference_pressure / (R * T))
        backwards = is_reversible * jnp.exp(net.T @ potentials)
        padded = jnp.append(C, 1.0)
        rates = padded[reactants].prod(axis=0) - backwards * padded[products].prod(axis=0)
        production = net @ (multipliers * k * rates)
        heating = -T * (h @ production) / (cp @ C)
        return heating, production * weights / density

    return field


def molecules(coefficients):
    """The species of each molecule on one side of each reaction, padded with one past the last."""
    count, most = len(coefficients), int(coefficients.sum(axis=0).max())
    listed = [np.repeat(np.arange(count), own.astype(int)) for own in coefficients.T]
    return np.array([np.pad(own, (0, most - len(own)), constant_values=count) for own in listed]).T


def arrhenius(rates):
    A, b, E = np.array(
        [(k.pre_exponential_factor, k.temperature_exponent, k.activation_energy) for k in rates]
    ).T
    return lambda T: A * jnp.exp(b * jnp.log(T) - E / R / T)


def mixture():
    gas = cantera.Solution("gri30.yaml")
    gas.TPX = START
    return gas


def ignition_delay(gas):
    """As a function of a multiplier for each reaction, and of any options for `solve`."""
    field, start = reactor(gas), (gas.T, gas.Y)
    ignites = isocline.Event(lambda t, state, _: state[0] - (start[0] + RISE))

    def delay(multipliers, **options):
        solution = isocline.solve(field, start, [0, END], multipliers, event=ignites, **options)
        return solution.event_ts[0]

    return delay


def by_cantera(near, rtol=1e-10, with_gradient=False):
    """The delay, by one step of Newton's method from a time `near` it, and its gradient."""
    own = cantera.IdealGasConstPressureReactor(mixture(), clone=False)
    network, gas = cantera.ReactorNet([own]), own.phase
    for i in range(gas.n_reactions * with_gradient):
        own.add_sensitivity_reaction(i)
    network.rtol, network.atol = rtol, 1e-6 * rtol
    network.rtol_sensitivity = network.atol_sensitivity = 1e-6
    network.advance(near)
    heating = gas.heat_release_rate / (gas.density * gas.cp_mass)
    # Cantera's sensitivities are relative to the value.
    changes = [
        gas.T * network.sensitivity("temperature", i) for i in range(network.n_sensitivity_params)
    ]
    return near - (gas.T - START[0] - RISE) / heating, -np.array(changes) / heating


def main():
    jax.config.update("jax_enable_x64", True)
    gas = mixture()
    with_gradient = jax.value_and_grad(ignition_delay(gas))
    delay, gradient = with_gradient(jnp.ones(gas.n_reactions), solver=isocline.BDF(), rtol=1e-7)
    their_delay, their_gradient = by_cantera(float(delay), with_gradient=True)

    print(f"Delay: {1e3 * delay:.5f} ms, by Cantera: {1e3 * their_delay:.5f} ms")
    print(f"{'d ln(delay) / d ln(rate)':34} {'Isocline':>9} {'Cantera':>9}")
    for i in np.argsort(-abs(gradient))[:8].tolist():
        ours, theirs = gradient[i] / delay, their_gradient[i] / their_delay
        print(f"{gas.reaction(i).equation:34} {ours:9.5f} {theirs:9.5f}")
    difference = abs(gradient - their_gradient).max() / delay
    print(f"Largest difference over {gas.n_reactions} reactions: {difference:.1e}")


if __name__ == "__main__":
    main()

"""Throw a ball so that its third bounce lands on a mark, by differentiating through the bounces."""

import jax
import jax.numpy as jnp

import isocline

jax.config.update("jax_enable_x64", True)

GRAVITY, DRAG, RESTITUTION = 9.81, 0.05, 0.8
MARK = 12.0  # metres away


def flight(t, ball, args):
    velocity = ball["velocity"]
    drag = DRAG * jnp.linalg.norm(velocity) * velocity
    return {"position": velocity, "velocity": jnp.array([0.0, -GRAVITY]) - drag}


def height(t, ball, args):
    return ball["position"][1]


def bounce(t, ball, args):
    return ball | {"velocity": ball["velocity"] * jnp.array([1.0, -RESTITUTION])}


def throw(speed, duration, **options):
    ball = {"position": jnp.array([0.0, 1.5]), "velocity": speed * jnp.array([0.8, 0.6])}
    event = isocline.Event(height, affect=bounce)
    return isocline.solve(flight, ball, [0.0, duration], event=event, rtol=1e-9, **options)


@jax.jit
@jax.value_and_grad
def third_bounce(speed):
    return throw(speed, 4.0).event_ys["position"][2, 0]


speed = 4.0
for _ in range(5):  # Newton's method
    distance, slope = third_bounce(speed)
    print(f"At {speed:.6f} m/s the third bounce is at {distance:.6f} m.")
    speed -= (distance - MARK) / slope

quotient = (third_bounce(speed + 1e-4)[0] - third_bounce(speed - 1e-4)[0]) / 2e-4
print(f"Derivative: {third_bounce(speed)[1]:.6f}, by differences: {quotient:.6f}")

print("\nLeft alone, the ball comes to rest after endless bounces:")
print(throw(speed, 60.0, throw=False).explain())

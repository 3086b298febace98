"""Stable-Baselines3: SAC on four pendulums. A step is one move in the environments, and the two updates after it."""

import clock
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

ENVIRONMENTS = 4


class Tick(BaseCallback):
    def _on_rollout_start(self):
        clock.tick()

    def _on_step(self):
        return True


pendulums = make_vec_env("Pendulum-v1", n_envs=ENVIRONMENTS, seed=0)
agent = SAC("MlpPolicy", pendulums, batch_size=256, gradient_steps=2, learning_starts=0, seed=0, device=clock.DEVICE)
clock.gate()
agent.learn(total_timesteps=2 * clock.STEPS * ENVIRONMENTS, callback=Tick())
clock.done(agent.actor.mu.weight)

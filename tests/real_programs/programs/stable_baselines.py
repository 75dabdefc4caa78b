"""Stable-Baselines3: PPO, and SAC with its three optimizers and its target network."""

from fingerprint import show
from stable_baselines3 import PPO, SAC

common = {"seed": 0, "device": "cpu", "batch_size": 16}
ppo = PPO("MlpPolicy", "CartPole-v1", n_steps=32, n_epochs=2, **common).learn(64)
sac = SAC("MlpPolicy", "Pendulum-v1", learning_starts=16, buffer_size=100, **common).learn(20)
show(*ppo.policy.state_dict().values(), *sac.policy.state_dict().values())

# Reinforcement learning on the true reward, with our default recipe.
env: dm_control/cartpole-swingup
method: expert
env_steps: 40_000

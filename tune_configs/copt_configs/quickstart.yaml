# Swing up and balance a pole, from the bundled expert's demonstrations. Sized for two cores.
env: dm_control/cartpole-swingup
method: copt-ail
env_steps: 50_000
stop: {score: 0.95}

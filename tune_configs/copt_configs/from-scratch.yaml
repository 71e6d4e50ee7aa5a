# From a task's name alone: train an expert, record ten demonstrations, and imitate them.
env: dm_control/walker-stand
demos: {expert: {env_steps: 100_000}}
method: [copt-ail, ail, bc]
env_steps: 30_000

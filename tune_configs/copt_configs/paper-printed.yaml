# The paper's Algorithm 3 exactly as printed, which is simpler than the authors' code.
method: copt-ail-printed-paper
env:
  - dm_control/cartpole-swingup
  - dm_control/finger-spin
  - dm_control/hopper-stand
  - dm_control/hopper-hop
  - dm_control/walker-stand
  - dm_control/walker-walk
  - dm_control/walker-run
  - dm_control/cheetah-run
seeds: [0, 1, 2]
num_demos: 10
env_steps: 500_000
evaluation: {every: 10_000}
tasks:  # where no expert is bundled, DrQ-v2 trains one first, on its own budgets and with its own walker settings
  cartpole-swingup: {env_steps: 200_000}
  finger-spin: {env_steps: 200_000, num_demos: 50}
  walker-stand:
    demos: &easy-walker
      expert: {method: expert-paper, env_steps: 1_100_000, hyperparameters: {n_step: 1, batch_size: 512, noise_steps: 200_000}}
  walker-walk:
    demos: *easy-walker
  walker-run:
    demos:
      expert: {method: expert-paper, env_steps: 3_100_000, hyperparameters: {n_step: 1, batch_size: 512, noise_steps: 1_000_000}}
  cheetah-run:
    demos:
      expert: {method: expert-paper, env_steps: 3_100_000, hyperparameters: {noise_steps: 1_000_000}}

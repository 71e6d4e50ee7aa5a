# Every method with the same networks, input scaling and rates, at equal interactions.
method: [copt-ail, bc, iq-learn, ppil, filter, hype, dac, sqil, csil]
env_steps: 50_000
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
tasks:  # no expert is bundled for these, so one is trained first
  walker-stand: {demos: {expert: {env_steps: 200_000}}}
  walker-walk: {demos: {expert: {env_steps: 300_000}}}
  walker-run: {demos: {expert: {env_steps: 1_000_000}}}
  cheetah-run: {demos: {expert: {env_steps: 1_000_000}}}

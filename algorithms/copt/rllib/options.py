"""Which of RLlib's options take effect. Any other that differs from its default is refused by name."""

from typing import Any

from ray.rllib.policy.policy import PolicySpec

from copt.errors import InputError

SUPPORTED = {
    *("algo_class", "env", "env_config", "seed", "log_level", "log_sys_usage", "metrics_num_episodes_for_smoothing"),
    *("num_cpus_for_main_process", "custom_resources_for_main_process", "placement_strategy"),
    *("extra_python_environs_for_driver", "extra_python_environs_for_worker"),
    *("num_env_runners", "num_envs_per_env_runner", "env_runner_cls", "sample_timeout_s"),
    *("num_cpus_per_env_runner", "num_gpus_per_env_runner", "custom_resources_per_env_runner"),
    *("restart_failed_env_runners", "max_num_env_runner_restarts"),
    *("num_learners", "num_cpus_per_learner", "num_gpus_per_learner", "custom_resources_per_learner", "local_gpu_idx"),
    *("evaluation_duration", "evaluation_num_env_runners", "evaluation_sample_timeout_s"),
    *("callbacks_class", "callbacks_on_algorithm_init", "callbacks_on_train_result", "callbacks_on_checkpoint_loaded"),
    *("callbacks_on_environment_created", "callbacks_on_sample_end"),
    *("callbacks_on_episode_created", "callbacks_on_episode_start"),
    *("callbacks_on_episode_step", "callbacks_on_episode_end"),
    *("callbacks_on_evaluate_start", "callbacks_on_evaluate_end"),
}
_SET_BY_RLLIB = {
    "class",
    "_is_frozen",
    "simple_optimizer",
    "_is_atari",
    "_prior_exploration_config",
    "__stdout_file__",
    "__stderr_file__",
}

_HYPERPARAMETERS = "Pass imitation(hyperparameters={...})."
_WRAPPERS = "Transform observations and actions with Gymnasium wrappers in the environment's creator."
_ADVICE = {
    **dict.fromkeys(("lr", "gamma", "grad_clip", "train_batch_size", "train_batch_size_per_learner"), _HYPERPARAMETERS),
    **dict.fromkeys(("model_config", "model", "rollout_fragment_length", "num_epochs", "explore"), _HYPERPARAMETERS),
    **dict.fromkeys(("env_to_module_connector", "module_to_env_connector", "learner_connector"), _WRAPPERS),
    "evaluation_interval": "Evaluation is timed in environment steps: use imitation(eval_every=...).",
    "evaluation_duration_unit": "An evaluation is a number of episodes.",
    "evaluation_parallel_to_training": "Evaluation runs beside training whenever evaluation_num_env_runners is set.",
    **dict.fromkeys(("evaluation_config", "custom_evaluation_function"), "Evaluate algo.policy() as you like."),
    "min_time_s_per_iteration": "Use imitation(iteration_s=...).",
    "num_gpus": "Use learners(num_gpus_per_learner=...).",
}


def refuse_unsupported(config: Any, defaults: Any, own: set[str]) -> None:
    """Raise `InputError` for each option of `config` that is neither supported, our `own`, nor as in `defaults`."""
    stock, ignored = vars(defaults), SUPPORTED | _SET_BY_RLLIB | own
    changed = [
        name.strip("_")
        for name, value in vars(config).items()
        if name not in ignored and not (name in stock and _same(value, stock[name]))
    ]
    if changed:
        advice = dict.fromkeys(_ADVICE.get(name, "Leave it at its default.") for name in changed)
        raise InputError(f"copt does not support RLlib's {', '.join(changed)}. {' '.join(advice)}")


def _same(value: Any, default: Any) -> bool:
    """RLlib copies its config through dicts and pickles, which turns some defaults into equivalent objects."""
    if isinstance(default, dict) and isinstance(value, dict):
        return value.keys() == default.keys() and all(_same(value[key], default[key]) for key in default)
    if isinstance(default, PolicySpec):
        return default.get_state() == (value.get_state() if isinstance(value, PolicySpec) else value)
    return value is default or (isinstance(equal := value == default, bool) and equal)

"""The topics under which `--help` and the reference list the settings."""

from collections.abc import Iterable

MOST_USED, OTHER = "Most used", "Other"

# A few names, such as `out`, are flags of the command line and no setting.
TOPICS = {
    MOST_USED: """
        steps seed seeds out config preset num_envs env_option hidden lr gamma device""",
    "Stopping and evaluation": """
        target_return time_limit eval_every eval_episodes eval_env eval_env_option""",
    "Environment": "max_episode_steps history retry_seeds retry_below",
    "Network": """
        activation norm residual shared_trunk dueling encoder actor_keys one_hot candidates
        initial_log_std""",
    "Memory": "memory memory_size sequence_length burn_in",
    "Normalisation": """
        normalize_obs normalize_reward normalize_value normalizer_eps reward_clip reward_scale""",
    "Optimizer": """
        optimizer lr_schedule desired_kl max_grad_norm weight_decay momentum optimizer_eps""",
    "Batch and update": """
        horizon minibatch_size epochs batch_size train_every gradient_steps learning_starts
        policy_delay critic_epochs""",
    "Policy gradient": """
        gae_lambda normalize_advantage positive_advantage clip clip_schedule value_clip value_coef
        target_kl""",
    "Entropy": """
        entropy_coef entropy_in entropy_softplus entropy_gradient temperature learn_temperature
        target_entropy""",
    "Trust region": """
        max_kl cg_steps cg_damping line_search_steps line_search_shrink dual_steps dual_l2""",
    "Q-learning": """
        n_step q_lambda target target_every tau critics critic_loss target_noise target_noise_clip
        value_network min_return max_return atoms quantiles drop_quantiles""",
    "Replay": """
        buffer_size replay priority_alpha priority_beta her her_probability goal_terminates
        goal_reward""",
    "Exploration": """
        random_steps epsilon_start epsilon_end epsilon_fraction epsilon_spread epsilon_probability
        noisy gaussian_noise gaussian_noise_probability ou_noise ou_theta ou_noise_probability
        parameter_noise parameter_noise_probability""",
    "Separate critic": """
        critic_hidden critic_keys critic_encoder critic_optimizer critic_lr critic_lr_schedule
        critic_weight_decay critic_max_grad_norm critic_tau""",
    "Dataset": "dataset prefill record_from expert expert_episodes loss cql_alpha q_weight",
    "Meta-learning": """
        tasks episodes inner_steps eval_inner_steps inner_loss inner_lr learn_inner_lr
        outer_step""",
    "Multi-agent": "central_critic agent_index self_play opponents opponent_share snapshot_every",
    "Checkpoint": """
        resume checkpoint_every keep_checkpoints save_replay exact_resume_steps init_from
        init_optimizer""",
    "Logging": "log_every log_info log_to",
    "Speed": "collect threads env_threads env_workers env_batch compile precision seconds",
    "Ray": "workers ray_address eval_workers sync_every worker_episodes worker_exploration",
}


def by_topic(names: Iterable[str]) -> dict[str, list[str]]:
    """The topics that have some of these names. A user's own settings come last, as `OTHER`."""
    given = list(names)
    grouped = {
        topic: [name for name in listed.split() if name in given]
        for topic, listed in TOPICS.items()
    }
    placed = {name for group in grouped.values() for name in group}
    grouped[OTHER] = [name for name in given if name not in placed]
    return {topic: group for topic, group in grouped.items() if group}

"""The columns and consumers of the host's pipeline."""

ROLLOUT = "actor_rollout"
TRAIN = "actor_train"
RESPONSES = "responses"
AGE = "age"
COMPLETED = "rollout_completed"

COLUMNS = (
    "prompts",
    "prompt_length",
    RESPONSES,
    "response_length",
    "attention_mask",
    "labels",
    "input_ids",
    "input_ids_length",
    "actor_rollout",
    "rm_scores",
    "token_level_rewards",
    "old_log_prob",
    "ref_log_prob",
    "advantages",
    "returns",
)
CONSUMERS = (
    "trainer",
    ROLLOUT,
    "actor_image_embeds",
    "actor_log_prob",
    "ref_log_prob",
    TRAIN,
    "compute_advantage",
    "rule_reward",
    "reward_scores",
    "grpo_metrics",
)
BALANCED_CONSUMERS = ("ref_log_prob", "actor_log_prob", "reward_scores", TRAIN)
LENGTH_COLUMNS = ("prompt_length", "response_length")

MULTIMODAL_COLUMNS = (
    "image",
    "image_shape",
    "image_num",
    "pixel_values",
    "image_grid_thw",
    "vit_embeds",
    "position_ids",
    "video",
    "video_shape",
    "video_fps",
    "video_num",
    "labels",
)


def multimodal_inputs(reuse_image_embeds: bool) -> dict[str, list[str]]:
    """The multimodal columns that each consumer reads."""
    grid = ["image_grid_thw", "image_num", "video_num"]
    pixels, embeds = ["pixel_values", *grid], ["vit_embeds", *grid]
    inputs = {"rule_reward": ["labels"]}
    for model in ("actor_log_prob", "ref_log_prob", TRAIN):
        inputs[model] = embeds if reuse_image_embeds else pixels
    if reuse_image_embeds:
        return {**inputs, ROLLOUT: embeds, "actor_image_embeds": pixels}
    images = ["image", "image_shape", "image_num"]
    return {**inputs, ROLLOUT: [*images, "video", "video_shape", "video_fps", "video_num"]}


def pipeline_inputs(
    rl_config: object, dataset_keys: list[str], *, partial: bool, multimodal: bool
) -> dict[str, list[str]]:
    """The columns that each consumer reads."""
    response = [RESPONSES, "response_length"]
    sequence = ["input_ids", *response, "prompt_length"]
    masks = ["attention_mask", "position_ids"] * multimodal
    rewards = ["rm_scores"]
    if getattr(rl_config, "adv_estimator", None) == "gae":
        with_kl = getattr(rl_config, "use_kl_in_reward", False)
        rewards = ["values", "token_level_rewards" if with_kl else "rm_scores"]
    rollout = ["prompts", "prompt_length", *["input_ids", "input_ids_length"] * multimodal]
    log_prob = [*sequence, *masks, *["input_ids_length"] * multimodal]
    summary = ["rm_scores", "advantages", "returns", "prompt_length", *response]
    return {
        ROLLOUT: rollout + response * partial,
        "actor_image_embeds": ["input_ids"],
        "actor_log_prob": log_prob,
        "ref_log_prob": log_prob,
        TRAIN: [*sequence, "advantages", "old_log_prob", "ref_log_prob", *masks],
        "rule_reward": ["prompts", *response, *dataset_keys],
        "reward_scores": [*sequence, *dataset_keys],
        "compute_advantage": [*rewards, *response],
        **{f"{algorithm}_metrics": summary for algorithm in ("grpo", "ppo", "dapo")},
    }

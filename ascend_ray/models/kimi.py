"""The text half of Kimi K2.5 and later. Like Kimi K2, it is DeepSeek V3."""

from ascend_ray.models.deepseek import DeepseekV3


class KimiK25(DeepseekV3):
    renames = (
        (r"^language_model\.", ""),
        (r"^model\.language_model\.", "model."),
        (r"^model\.blocks\.", "model.layers."),  # as transformers saves them
    )

    def skipped_tensors(self) -> list[str]:
        return [*super().skipped_tensors(), r"(model\.)?(vision_tower|mm_projector)\..*"]

"""What is raced."""

from typing import Literal, NamedTuple

EAGER, INDUCTOR, TUNED = "eager", "inductor", "tuned"
OURS, OURS_WITH_LOGITS, OURS_SM80 = "ours", "ours_with_logits", "ours_sm80"

VARIANTS = {
    EAGER: "eager",
    INDUCTOR: "Inductor",
    TUNED: "tuned Inductor",
    OURS: "ours",
    OURS_WITH_LOGITS: "ours, without `fused_loss`",
    OURS_SM80: "ours, with sm_80's choices",
}


class Row(NamedTuple):
    """One batch for each of `lengths`, an image's side. The variants are a default run's."""

    title: str
    model: Literal["bert", "gpt2", "llama", "resnet"]
    task: Literal["inference", "training", "fine-tuning"]
    batch: int
    lengths: tuple[int, ...]
    variants: tuple[str, ...]
    cuda_graphs: bool = False
    on_cpu: bool = False

    @property
    def peer(self) -> str:
        return TUNED if TUNED in self.variants else INDUCTOR

    @property
    def is_causal(self) -> bool:
        return self.model in ("gpt2", "llama")

    def offers(self, variant: str) -> bool:
        return variant in self.variants or (variant == OURS_WITH_LOGITS and self.is_causal)


_THREE = (EAGER, INDUCTOR, OURS)
_FOUR = (EAGER, INDUCTOR, TUNED, OURS)
_FIVE = (*_FOUR, OURS_SM80)

ROWS = {
    "bert": Row("BERT-base inference, 32 x 512", "bert", "inference", 32, (512,), _FIVE),
    "bert_latency": Row(
        "BERT-base inference, 1 x 128, CUDA graphs",
        "bert",
        "inference",
        1,
        (128,),
        _FOUR,
        cuda_graphs=True,
    ),
    "gpt2": Row("GPT-2 fwd+bwd, 16 x 1024", "gpt2", "training", 16, (1024,), _FIVE),
    "llama": Row("Llama fwd+bwd, 4 x 2048", "llama", "training", 4, (2048,), _FOUR),
    "bert_fine_tuning": Row(
        "BERT-base fine-tuning, padded",
        "bert",
        "fine-tuning",
        32,
        (312, 184, 448, 264, 496, 136, 400, 224),
        _THREE,
    ),
    "llama_lora": Row(
        "Llama with LoRA, padded",
        "llama",
        "fine-tuning",
        4,
        (744, 456, 1000, 616, 904, 328, 840, 552),
        _THREE,
    ),
    "resnet": Row("ResNet-50 inference, batch 128", "resnet", "inference", 128, (224,), _THREE),
    "cpu": Row(
        "BERT-base inference on the CPU, 8 x 128",
        "bert",
        "inference",
        8,
        (128,),
        _THREE,
        on_cpu=True,
    ),
}

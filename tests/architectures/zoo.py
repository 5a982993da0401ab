"""Real architectures, tiny and with random weights, each with a loss and made-up data."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import samestep

SAMPLES, VOCABULARY = 12, 64
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = TEXT | SIZES
DECODER = ENCODER | {"num_key_value_heads": 2, "attention_dropout": 0.1}
BART = {"d_model": 32} | {
    f"{half}_{key}": value
    for half in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
WAVE = ENCODER | {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 16}
WAVE |= {"num_conv_pos_embedding_groups": 4, "mask_time_prob": 0.3, "mask_time_length": 2, "layerdrop": 0.3}
IMAGE = {"image_size": 32, "num_labels": 5}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


class Wrapped(samestep.Task):
    def __init__(self, net, compute):
        super().__init__()
        self.net, self.compute = net, compute

    def loss(self, batch):
        return self.compute(self.net, batch)


def tokens(number):
    """Of unequal lengths, so that the micro-batches have unequal weights."""
    mask = torch.arange(16) < 6 + number % 11
    ids = torch.randint(3, VOCABULARY, (16,)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def sentence(number):
    return tokens(number) | {"labels": number % 2}


def waveform(number):
    return {"input_values": torch.randn(800), "labels": torch.randint(3, VOCABULARY, (4,))}


def spectrogram(number):
    return {"input_features": torch.randn(8, 32), "labels": torch.randint(3, VOCABULARY, (6,))}


def picture(number, size=32):
    return {"pixel_values": torch.randn(3, size, size), "labels": number % 5}


def unlabelled(number):
    return {"pixel_values": torch.randn(3, 32, 32)}


def scene(number):
    return {"pixel_values": torch.randn(3, 64, 64), "labels": torch.randint(5, (64, 64))}


def captioned(number):
    return {"input_ids": tokens(number)["input_ids"], "pixel_values": torch.randn(3, 32, 32)}


def own_loss(net, batch, **more):
    loss = net(**batch, **more).loss
    labels = batch.get("labels")
    return {"loss": loss, "weight": (labels >= 0).sum()} if labels is not None and labels.dim() == 2 else loss


def hugging_face(kind, head, sample, settings, adapter=None, **more):
    def build():
        import transformers

        net = getattr(transformers, f"AutoModel{head}").from_config(transformers.AutoConfig.for_model(kind, **settings))
        if adapter:
            import peft

            net = peft.get_peft_model(net, getattr(peft, adapter[0])(**adapter[1]))
        return Wrapped(net, functools.partial(own_loss, **more)), [sample(n) for n in range(SAMPLES)], None

    return build


def causal(kind, settings, adapter=None):
    return hugging_face(kind, "ForCausalLM", tokens, settings, adapter)


def classify(net, batch):
    output = net(batch["pixel_values"])
    logits = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    return sum(F.cross_entropy(each, batch["labels"]) for each in logits)


def from_timm(name, size=64, **settings):
    def build():
        import timm

        net = timm.create_model(name, num_classes=5, **settings)
        return Wrapped(net, classify), [picture(n, size) for n in range(SAMPLES)], None

    return build


def from_torchvision(name, sample=lambda number: picture(number, 64), **settings):
    def build():
        import torchvision

        net = torchvision.models.get_model(name, num_classes=5, **settings)
        return Wrapped(net, classify), [sample(n) for n in range(SAMPLES)], None

    return build


def detect(net, batch):
    return sum(net(*batch).values())


def as_lists(samples):
    return [list(column) for column in zip(*samples, strict=True)]


def objects(number):
    corners = torch.rand(1 + number % 3, 2) * 24
    boxes = torch.cat([corners, corners + 20 + 16 * torch.rand_like(corners)], 1)
    masks = (torch.rand(len(boxes), 64, 64) > 0.5).to(torch.uint8)
    return torch.rand(3, 64, 64), {"boxes": boxes, "labels": torch.randint(1, 3, (len(boxes),)), "masks": masks}


def detector(name):
    def build():
        from torchvision.models import detection

        layers = [layer for n in (3, 32, 32) for layer in (nn.Conv2d(n, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.SiLU())]
        (backbone := nn.Sequential(*layers)).out_channels = 32
        ratios = (1.0,) if name == "FCOS" else (0.5, 1.0, 2.0)
        anchors = detection.anchor_utils.AnchorGenerator(((8,) if name == "FCOS" else (16, 32),), (ratios,))
        settings = {"anchor_generator": anchors}
        if name.endswith("RCNN"):
            settings = {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 8, "rpn_post_nms_top_n_train": 16}
        net = getattr(detection, name)(backbone, 3, min_size=64, max_size=64, **settings)
        return Wrapped(net, detect), [objects(n) for n in range(SAMPLES)], as_lists

    return build


EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
LORA = {"r": 2, "lora_dropout": 0.1, "init_lora_weights": False}
T5 = TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
GPT2 = TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}
MAMBA = TEXT | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
VIT = SIZES | IMAGE | {"patch_size": 8, "hidden_dropout_prob": 0.1}

ARCHITECTURES = {
    # Encoders
    "bert": hugging_face("bert", "ForMaskedLM", tokens, ENCODER),
    "roberta": hugging_face("roberta", "ForSequenceClassification", sentence, ENCODER),
    "albert": hugging_face("albert", "ForMaskedLM", tokens, ENCODER | {"embedding_size": 16}),
    "deberta_v2": hugging_face("deberta-v2", "ForMaskedLM", tokens, ENCODER | {"relative_attention": True}),
    "modernbert": hugging_face("modernbert", "ForMaskedLM", tokens, ENCODER | {"cls_token_id": 1, "sep_token_id": 2}),
    "roformer": hugging_face("roformer", "ForMaskedLM", tokens, ENCODER),
    # Decoders
    "gpt2": causal("gpt2", GPT2),
    "llama": causal("llama", DECODER),
    "llama_dynamic_rope": causal("llama", DECODER | DYNAMIC_ROPE | {"max_position_embeddings": 8}),
    "mistral": causal("mistral", DECODER | {"sliding_window": 4}),
    "qwen3": causal("qwen3", DECODER | {"head_dim": 8}),
    "gemma3": causal("gemma3_text", DECODER | {"head_dim": 8, "sliding_window": 4}),
    "gpt_neox": causal("gpt_neox", ENCODER | {"hidden_dropout": 0.1}),
    "opt": causal("opt", ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32, "layerdrop": 0.3}),
    "bloom": causal("bloom", TEXT | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "t5": hugging_face("t5", "ForSeq2SeqLM", tokens, T5),
    "bart": hugging_face("bart", "ForSeq2SeqLM", tokens, TEXT | BART | {"encoder_layerdrop": 0.3}),
    # Mixtures of experts
    "mixtral": causal("mixtral", DECODER | EXPERTS | {"num_local_experts": 4, "router_jitter_noise": 0.1}),
    "qwen3_moe": causal("qwen3_moe", DECODER | EXPERTS | {"num_experts": 8, "moe_intermediate_size": 16}),
    "switch": hugging_face(
        "switch_transformers",
        "ForSeq2SeqLM",
        tokens,
        T5 | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    # State-space and recurrent
    "mamba": causal("mamba", MAMBA),
    "mamba2": causal("mamba2", MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}),
    "rwkv": causal("rwkv", TEXT | {"hidden_size": 32, "num_hidden_layers": 2}),
    # Speech
    "wav2vec2": hugging_face("wav2vec2", "ForCTC", waveform, WAVE),
    "conformer": hugging_face("wav2vec2-conformer", "ForCTC", waveform, WAVE | {"position_embeddings_type": "rotary"}),
    "whisper": hugging_face(
        "whisper",
        "ForSpeechSeq2Seq",
        spectrogram,
        TEXT | BART | {"num_mel_bins": 8, "max_source_positions": 16, "decoder_start_token_id": 1},
    ),
    # Vision, from transformers
    "vit": hugging_face("vit", "ForImageClassification", picture, VIT),
    "mae": hugging_face(
        "vit_mae", "ForPreTraining", unlabelled, VIT | {f"decoder_{key}": value for key, value in SIZES.items()}
    ),
    "swin": hugging_face(
        "swin",
        "ForImageClassification",
        picture,
        IMAGE | {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2},
    ),
    "segformer": hugging_face(
        "segformer",
        "ForSemanticSegmentation",
        scene,
        {"num_labels": 5, "hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 16},
    ),
    "clip": hugging_face("clip", "", captioned, {"text_config": ENCODER, "vision_config": VIT}, return_loss=True),
    # Adapters
    "llama_lora": causal("llama", DECODER, ("LoraConfig", LORA | {"task_type": "CAUSAL_LM"})),
    "gpt2_dora": causal("gpt2", GPT2, ("LoraConfig", LORA | {"use_dora": True, "fan_in_fan_out": True})),
    "t5_ia3": hugging_face("t5", "ForSeq2SeqLM", tokens, T5, ("IA3Config", {"task_type": "SEQ_2_SEQ_LM"})),
    "gpt2_prefix": causal("gpt2", GPT2, ("PrefixTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4})),
    # timm
    "resnet": from_timm("test_resnet", drop_path_rate=0.2, drop_rate=0.1),
    "efficientnet": from_timm("test_efficientnet", drop_rate=0.2),
    "convnext": from_timm("test_convnext", drop_path_rate=0.2),
    "nfnet": from_timm("test_nfnet"),
    "byobnet": from_timm("test_byobnet"),
    "mambaout": from_timm("test_mambaout"),
    "timm_vit": from_timm("test_vit", img_size=64, patch_drop_rate=0.25, attn_drop_rate=0.1),
    "mobilevit": from_timm("mobilevit_xxs"),
    "levit": from_timm("levit_128s", img_size=64, depth=(1, 1, 1)),
    # torchvision
    "mobilenet_v3": from_torchvision("mobilenet_v3_small", width_mult=0.5),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", scene, weights_backbone=None),
    "faster_rcnn": detector("FasterRCNN"),
    "mask_rcnn": detector("MaskRCNN"),
    "retinanet": detector("RetinaNet"),
    "fcos": detector("FCOS"),
}

SETTINGS = {
    "steps": 3,
    "batch_size": 8,
    "micro_batch_size": 4,
    "workers": 0,
    "threads": 1,
    "device": "cpu",
    "log": {"every": 1},
    "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9, "clip_norm": 1.0},
}
BITWISE = SETTINGS | {"bitwise": True, "optimizer": {"name": "adamw", "clip_norm": 1.0}}


def build(name):
    torch.manual_seed(0)
    task, samples, collate = ARCHITECTURES[name]()
    return samestep.Job(task, samples, collate=collate)

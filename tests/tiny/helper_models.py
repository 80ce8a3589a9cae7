"""Small networks for Predict jobs."""

import torch
import transformers as tf

TURNS = {0: "0", 1: "90", 2: "180", 3: "270"}


def _save(out, kind, config, processor):
    torch.manual_seed(0)
    kind(config).save_pretrained(out)
    processor.save_pretrained(out)


def _resnet(**more):
    return tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **more)


def image_classifier(out):
    processor = tf.ViTImageProcessor(size={"height": 32, "width": 32})
    _save(out, tf.ResNetForImageClassification, _resnet(id2label=TURNS), processor)


def detector(out):
    """Its processor keeps a picture's proportions, so its inputs differ in shape."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.YolosConfig(**sizes, image_size=[64, 64], num_detection_tokens=5, initializer_range=0.2)
    processor = tf.YolosImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    _save(out, tf.YolosForObjectDetection, config, processor)


def sound_classifier(out):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": [8, 8], "conv_stride": [20, 20], "conv_kernel": [20, 20]}
    config = tf.Wav2Vec2Config(
        **sizes, **convolutions, num_conv_pos_embedding_groups=2, initializer_range=0.2
    )
    _save(out, tf.Wav2Vec2ForSequenceClassification, config, tf.Wav2Vec2FeatureExtractor())


def pp_doclayout_v3(out):
    """Its boxes mean nothing, but its outputs have the real names and axes."""
    stages = [16, 32, 48, 64]
    backbone = tf.HGNetV2Config(
        stem_channels=[3, 8, 8], stage_in_channels=[8, *stages[:3]], stage_mid_channels=[8] * 4,
        stage_out_channels=stages, hidden_sizes=stages, stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4, out_features=["stage1", "stage2", "stage3", "stage4"],
    )  # fmt: skip
    config = tf.PPDocLayoutV3Config(
        backbone_config=backbone, num_labels=25, encoder_in_channels=stages[1:], encoder_hidden_dim=32,
        encoder_ffn_dim=32, d_model=32, decoder_in_channels=[32] * 3, decoder_ffn_dim=32, decoder_layers=1,
        mask_enhanced=False, num_queries=12, x4_feat_dim=stages[0], mask_feature_channels=[16, 16],
        initializer_bias_prior_prob=0.5,
    )  # fmt: skip
    processor = tf.PPDocLayoutV3ImageProcessor(size={"height": 256, "width": 256})

    def with_boxes(config):  # as it is initialised, every box is empty
        network = tf.PPDocLayoutV3ForObjectDetection(config)
        for weight in network.parameters():
            if weight.dim() > 1:
                torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
        return network

    _save(out, with_boxes, config, processor)

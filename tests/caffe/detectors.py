"""Small nets in the manner of the SSD, Faster R-CNN and SegNet forks."""

from tests.caffe.nets import conv, dense, layer, one, source

CLASSES = 3
PRIORS = 8 * 8 * 4 + 4 * 4 * 3
DETECTION = (
    f"num_classes: {CLASSES} code_type: CENTER_SIZE keep_top_k: 20 confidence_threshold: 0.3 "
    "nms_param { nms_threshold: 0.45 top_k: 50 }"
)


def down(bottom, top, outputs=8):
    return conv(bottom, top, f"num_output: {outputs} kernel_size: 3 stride: 2 pad: 1")


def head(features, boxes, priors):
    text = ""
    for name, values in (("loc", 4), ("conf", CLASSES)):
        blob = f"{features}_{name}"
        text += conv(features, blob, f"num_output: {boxes * values} kernel_size: 3 pad: 1")
        text += one("Permute", "order: 0 order: 2 order: 3 order: 1", bottoms=blob, tops=f"{blob}_last")
        text += layer("Flatten", f"{blob}_last", f"{blob}_flat")
    return text + one("PriorBox", priors, "prior_box", f"{features}_priors", f"{features} data")


VARIANCES = "variance: 0.1 variance: 0.1 variance: 0.2 variance: 0.2"
SSD_BODY = (
    down("data", "a")
    + down("a", "b")
    + down("b", "c")
    + one("Normalize", "across_spatial: false channel_shared: false", "norm", "n", "b")
    + head("n", 4, f"min_size: 6 max_size: 12 aspect_ratio: 2 {VARIANCES}")
    + head("c", 3, f"min_size: 14 aspect_ratio: 3 clip: true {VARIANCES}")
    + layer("Concat", "n_loc_flat c_loc_flat", "loc")
    + layer("Concat", "n_conf_flat c_conf_flat", "conf")
    + layer("Concat", "n_priors c_priors", "priors", "concat_param { axis: 2 }")
)
SSD_SCORES = (
    source("data", 1, 3, 32, 32)
    + SSD_BODY
    + one("Reshape", f"shape {{ dim: 0 dim: -1 dim: {CLASSES} }}", bottoms="conf", tops="by_class")
    + one("Softmax", "axis: 2", bottoms="by_class", tops="chances")
    + layer("Flatten", "chances", "scores")
)


def ssd_deploy(fields=DETECTION):
    return SSD_SCORES + one("DetectionOutput", fields, "detection_output", "found", "loc scores priors")


ANNOTATED = layer(
    "AnnotatedData",
    "",
    "data label",
    "transform_param { force_color: true resize_param { resize_mode: WARP height: 32 width: 32 interp_mode: AREA } "
    "distort_param { hue_prob: 0.5 } } data_param { batch_size: 12 } annotated_data_param { batch_sampler { } }",
)
SSD_TRAIN = (
    ANNOTATED
    + SSD_BODY
    + layer(
        "MultiBoxLoss",
        "loc conf priors label",
        "loss",
        f"propagate_down: [true, true, false, false] multibox_loss_param {{ num_classes: {CLASSES} }}",
    )
)


def python(kind, bottoms, tops, arguments="'num_classes': 5"):
    return layer("Python", bottoms, tops, f'python_param {{ module: "m" layer: "{kind}" param_str: "{arguments}" }}')


def proposal_network(proposals):
    return (
        conv("data", "features", "num_output: 16 kernel_size: 16 stride: 16")
        + conv("features", "objectness", "num_output: 18 kernel_size: 1")
        + conv("features", "deltas", "num_output: 36 kernel_size: 1")
        + python("ProposalLayer", "objectness deltas im_info", proposals, "'feat_stride': 16")
    )


REGION_HEAD = (
    one("ROIPooling", "pooled_h: 7 pooled_w: 7", "roi_pooling", "pooled", "features rois")
    + dense("pooled", "classes", 5)
    + dense("pooled", "boxes", 20)
)
RCNN_TEST = source("data", 1, 3, 224, 224) + source("im_info", 1, 3) + proposal_network("rois") + REGION_HEAD
RCNN_TRAIN = (
    python("RoIDataLayer", "", "data im_info gt_boxes")
    + proposal_network("proposals")
    + python("AnchorTargetLayer", "objectness gt_boxes im_info data", "anchor_labels wanted inside outside")
    + one("Reshape", "shape { dim: [0, 2, -1, 0] }", bottoms="objectness", tops="two")
    + layer("SoftmaxWithLoss", "two anchor_labels", "anchor_loss")
    + layer("SmoothL1Loss", "deltas wanted inside outside", "delta_loss")
    + python("ProposalTargetLayer", "proposals gt_boxes", "rois labels targets w_in w_out")
    + REGION_HEAD
    + layer("SoftmaxWithLoss", "classes labels", "class_loss")
    + layer("SmoothL1Loss", "boxes targets w_in w_out", "box_loss")
)

SEGNET = (
    one("DenseImageData", "batch_size: 4 new_height: 45 new_width: 60", "dense_image_data", "data label", "")
    + conv("data", "x", "num_output: 8 kernel_size: 3 pad: 1")
    + layer("BN", "x", "x")
    + layer("Pooling", "x", "small mask", "pooling_param { kernel_size: 2 stride: 2 }")
    + one("Upsample", "scale: 2 pad_out_h: true", bottoms="small mask", tops="large")
    + layer("SoftmaxWithLoss", "large label", "loss")
)

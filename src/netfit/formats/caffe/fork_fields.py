"""The blocks that forks add to caffe.proto, in the notation of `schema`. `forks/` says where each comes from."""

_CODE_TYPE = "|CORNER|CENTER_SIZE|CORNER_SIZE code_type"

FORK_LAYER_BLOCKS = {
    "annotated_data_param": "Opaque* batch_sampler; text label_map_file; word anno_type",
    "bn_param": "LEARN|INFERENCE bn_mode; Filler scale_filler shift_filler slope_filler bias_filler;"
    "float momentum eps; bool frozen; DEFAULT|CAFFE|CUDNN engine",
    "dense_image_data_param": "text source mean_file root_folder; bool shuffle is_color mirror;"
    "uint batch_size rand_skip new_height new_width crop_width crop_height",
    "detection_evaluate_param": "uint num_classes; int background_label_id; float overlap_threshold;"
    "bool evaluate_difficult_gt; text name_size_file; Resize resize_param",
    "detection_output_param": f"uint num_classes; int background_label_id keep_top_k; Nms nms_param; {_CODE_TYPE};"
    "bool share_location variance_encoded_in_target visualize; float confidence_threshold visualize_threshold;"
    "Opaque save_output_param; text save_file",
    "interp_param": "int height width zoom_factor shrink_factor pad_beg pad_end",
    "mat_write_param": "text prefix source; int strip period",
    "multibox_loss_param": "L2|SMOOTH_L1 loc_loss_type; SOFTMAX|LOGISTIC conf_loss_type; word match_type;"
    f"NONE|MAX_NEGATIVE|HARD_EXAMPLE mining_type; {_CODE_TYPE}; Nms nms_param; uint num_classes;"
    "int background_label_id sample_size; float loc_weight overlap_threshold neg_pos_ratio neg_overlap;"
    "bool share_location use_prior_for_matching use_difficult_gt do_neg_mining encode_variance_in_target "
    "map_object_to_agnostic ignore_cross_boundary_bbox bp_inside use_prior_for_nms",
    "norm_param": "bool across_spatial channel_shared; Filler scale_filler; float eps",
    "permute_param": "uint* order",
    "prior_box_param": "float* min_size max_size aspect_ratio variance; bool flip clip; uint img_size img_h img_w;"
    "float step step_h step_w offset",
    "psroi_pooling_param": "float spatial_scale; uint output_dim group_size",
    "roi_pooling_param": "uint pooled_h pooled_w; float spatial_scale",
    "seg_accuracy_param": "word metric; int* ignore_label; bool reset",
    "shuffle_channel_param": "uint group",
    "smooth_l1_loss_param": "float sigma",
    "upsample_param": "uint scale scale_h scale_w upsample_h upsample_w; bool pad_out_h pad_out_w",
    "video_data_param": "word video_type; int device_id; text video_file; uint skip_frames",
}

FORK_MESSAGES = {
    "Nms": "float nms_threshold eta; int top_k",
    "Resize": "float prob; |WARP|FIT_SMALL_SIZE|FIT_LARGE_SIZE_AND_PAD resize_mode; word pad_mode; word* interp_mode;"
    "uint height width height_scale width_scale; float* pad_value",
}

"""The OpInfos that hold TVM's imports to PyTorch. `F.` stands for `nn.functional.`."""


def _names(text):
    return [name.replace("F.", "nn.functional.") for name in text.split()]


# Together they must reach every entry of `tvm_bridge.importing.primitives`.
PRIMITIVE = {
    "_pointwise": _names("""
        abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
        bitwise_xor ceil clamp clamp_min cos cosh div.floor_rounding div.no_rounding_mode
        div.trunc_rounding eq erf exp expm1 floor fmod ge gt isnan le log log10 log1p log2
        logical_and logical_not logical_or lt maximum minimum mul ne neg F.gelu F.hardtanh F.relu
        pow __rpow__ reciprocal remainder round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
        where
    """),
    "_movement": _names("""
        alias_copy arange as_strided bfloat16 bool byte cat clone constant_pad_nd diagonal double
        expand flip full full_like half long F.pad.circular permute repeat scalar_tensor select
        slice slice_scatter squeeze.multiple unfold unsqueeze view
    """),
    "_indexing": _names("""
        __getitem__ gather index_add index_copy index_put index_select F.embedding F.pad.reflect
        scatter scatter_add
    """),
    "_reductions": _names("""
        amax amin log_softmax mean F.adaptive_avg_pool2d F.adaptive_avg_pool3d F.avg_pool2d
        F.avg_pool3d F.max_pool2d F.max_pool3d prod softmax sum
    """),
    "_ordering": _names("cumprod cumsum sort"),
    "_products": _names("""
        addmm baddbmm bmm dot mm mv F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d
        F.conv_transpose3d
    """),
}

DECOMPOSED = {
    "activations": _names("""
        F.celu F.elu F.glu F.hardshrink F.hardsigmoid F.hardswish F.leaky_relu F.logsigmoid F.mish
        F.prelu F.relu6 F.selu F.silu F.softplus F.softshrink F.softsign F.threshold
    """),
    "arithmetic": _names("""
        addcmul addmv bucketize einsum floor_divide isfinite isin isinf lerp logaddexp
        logical_xor masked_fill matmul nan_to_num outer round.decimals_3 round.decimals_neg_3 rsub
        square xlogy
    """),
    "layers": _names("""
        F.batch_norm F.cross_entropy F.group_norm F.instance_norm F.layer_norm F.linear
        F.normalize F.rms_norm F.scaled_dot_product_attention
    """),
    "statistics": _names("""
        all any argmax argmin argsort linalg.vector_norm logsumexp max.reduction_no_dim
        max.reduction_with_dim median min.reduction_no_dim min.reduction_with_dim std topk var
        var_mean
    """),
    "resampling": _names("""
        F.adaptive_avg_pool1d F.avg_pool1d F.grid_sample F.interpolate.area F.interpolate.bicubic
        F.interpolate.bilinear F.interpolate.linear F.interpolate.nearest
        F.interpolate.nearest-exact F.interpolate.trilinear F.max_pool1d
    """),
    "rearranging": _names("""
        chunk diagonal_scatter eye index_fill linspace narrow F.one_hot F.pad.replicate
        F.pixel_shuffle F.unfold repeat_interleave roll select_scatter split_with_sizes stack take
        take_along_dim tile tril triu unbind
    """),
}

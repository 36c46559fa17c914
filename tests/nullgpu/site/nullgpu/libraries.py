"""The hooks in torch and Triton."""

import atexit
import warnings

from nullgpu import counts

_registrations = []  # torch takes a library's kernels back when it is collected


def patch_torch(torch):
    replace_cudnn(torch)
    watch_attention(torch)
    torch.distributed._verify_params_across_processes = lambda *_: None  # DDP compares values on the device
    atexit.register(counts.report_exit)


def replace_cudnn(torch):
    """cuDNN's ops only allocate their results, and count as one launch. torch still decides when to call them."""
    from torch.utils._pytree import tree_map_only

    def moved(tree, device):
        def like(x):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        return tree_map_only(torch.Tensor, like, tree)

    def by_shape(op):
        def run(*args, **kwargs):
            counts.count("blas_launches")
            return moved(op(*moved(args, "meta"), **moved(kwargs, "meta")), args[0].device)

        return run

    def layout(x, weight):
        """cuDNN works channels-last if either operand is."""
        formats = {torch._prims_common.suggest_memory_format(one) for one in (x, weight)}
        return torch.channels_last if torch.channels_last in formats else torch.contiguous_format

    def convolution(x, weight, padding, stride, dilation, groups, *_):
        y = by_shape(torch.nn.functional.conv2d)(x, weight, None, stride, padding, dilation, groups)
        return torch.empty(y.shape, dtype=y.dtype, device=y.device, memory_format=layout(x, weight))

    def convolution_backward(dy, x, weight, *rest):
        counts.count("blas_launches")
        dx, dweight = (torch.empty_like(one, memory_format=layout(x, weight)) for one in (x, weight))
        grads = (dx, dweight, dy.new_empty(len(weight)))
        return tuple(grad if wanted else None for grad, wanted in zip(grads, rest[-1]))

    library = torch.library.Library("aten", "IMPL")
    _registrations.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for name in ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"):
            library.impl(name, by_shape(getattr(torch.ops.aten, name)), "CUDA")
        library.impl("cudnn_convolution", convolution, "CUDA")
        library.impl("convolution_backward", convolution_backward, "CUDA")


def watch_attention(torch):
    """Notes each call's backend. On a real GPU, cuDNN builds a plan for each new shape."""
    from torch.nn.attention import SDPBackend

    plain = torch.nn.functional.scaled_dot_product_attention
    seen = set()

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **more):
        y = plain(query, key, value, attn_mask, dropout_p, is_causal, **more)
        if query.is_cuda and not torch.compiler.is_compiling():
            inputs = [x.to(y.dtype) for x in (query, key, value)]  # as autocast hands them over
            backend = SDPBackend(torch._fused_sdp_choice(*inputs, attn_mask, dropout_p, is_causal, **more)).name
            shapes = (backend, y.dtype, y.requires_grad, attn_mask is None, query.shape, key.shape, key.stride())
            counts.attentions.append((backend, shapes not in seen))
            seen.add(shapes)
        return y

    torch.nn.functional.scaled_dot_product_attention = attention


class Uncompiled:
    """A kernel under NULLGPU_COMPILE=0. A launch only checks its grid, and where its tensors are."""

    function = None
    packed_metadata = None

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, *args):
        assert 0 <= x < 2**31 and 0 <= y < 2**16 and 0 <= z < 2**16, f"invalid grid {x, y, z}"
        for arg in args:
            for one in arg if isinstance(arg, tuple) else [arg]:
                assert getattr(getattr(one, "base", one), "is_cuda", True), "a CPU tensor reached Triton"
        counts.count("triton_launches")


def patch_triton(triton):
    plain = triton.JITFunction._do_compile

    def compile_variant(function, key, signature, device, *rest):
        begun = counts.cpu_seconds()
        if counts.setting("COMPILE", 1):
            kernel = plain(function, key, signature, device, *rest)
        else:
            kernel = function.device_caches[device][0].setdefault(key, Uncompiled())
        counts.compiles.append((function.__name__, counts.cpu_seconds() - begun))
        return kernel

    triton.JITFunction._do_compile = compile_variant

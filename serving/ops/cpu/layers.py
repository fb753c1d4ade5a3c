"""Builds the CPU's elementwise layers and mixtures of experts."""

from collections.abc import Sequence
from ctypes import addressof

from serving.ops.base import Elementwise, Expert, Linear, Router
from serving.ops.cpu import native
from serving.ops.cpu.native import NULL, address
from serving.ops.cpu.program import Op


def elementwise_op(kernel: int, spec: Elementwise) -> Op:
    group = len(spec.norm.weight) if spec.norm else spec.size
    if spec.size % group or (spec.norm and spec.broadcasts):
        raise ValueError(f"a norm of {group} does not fit {spec.size} columns")
    layer = native.Elementwise(
        norm=address(spec.norm.weight, group) if spec.norm else NULL,
        inputs=1 if spec.broadcasts else spec.size,
        outputs=spec.size,
        group=group,
        activation=spec.activation,
        multiply=spec.multiplies,
        eps=spec.norm.eps if spec.norm else 0,
        gain=spec.gain,
        scale=spec.scale,
    )
    return Op(kernel, layer, layer.inputs, spec.size, memory=spec)


def experts_op(router: Router | None, experts: Sequence[Expert]) -> Op:
    ops = [_op(linear) for expert in experts for linear in expert]
    inputs, neurons, outputs = ops[0].inputs, ops[0].outputs, ops[1].outputs
    if [(op.inputs, op.outputs) for op in ops] != [(inputs, neurons), (neurons, outputs)] * len(
        experts
    ):
        raise ValueError("the experts differ in shape")
    layers = (native.Layer * len(ops))(*map(_layer, ops))
    layer = native.Experts(
        layers=addressof(layers),
        count=len(experts),
        top_k=1,
        inputs=inputs,
        neurons=neurons,
        outputs=outputs,
    )
    if router is None:
        return Op(native.MIX_EXPERTS, layer, inputs + 1, outputs, memory=(ops, layers))
    logits = _op(router.logits)
    if (logits.inputs, logits.outputs) != (inputs, len(experts)) or router.top_k > len(experts):
        raise ValueError("the router does not fit the experts")
    layer.router, layer.top_k, layer.normalise = _layer(logits), router.top_k, router.normalise
    layer.scales = address(router.scales, len(experts))
    return Op(native.MIX_EXPERTS, layer, inputs, outputs, (ops, layers, router), logits.weights)


def _op(linear: Linear) -> Op:
    assert isinstance(linear, Op)
    return linear


def _layer(op: Op) -> native.Layer:
    return native.Layer(op.kernel, addressof(op.layer))

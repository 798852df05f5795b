"""Small ONNX models, good and bad, in the format's text syntax."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def parse(text, opset=18, ir_version=9):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def build(text, **options):
    return parse(text, **options).SerializeToString()


def binary(op, element, **options):
    return build(
        f"g ({element}[n] x, {element}[n] y) => ({element}[n] z) {{ z = {op}(x, y) }}", **options
    )


ADD = binary("Add", "float")

ENDLESS = build("""
    g (float[1] x) => (float[1] y) {
        on = Constant <value = bool {1}> ()
        most = Constant <value = int64 {9223372036854775807}> ()
        y = Loop(most, on, x) <body = b (int64 i, bool go, float[1] a) => (bool more, float[1] c) {
            more = Identity(go)
            c = Neg(a)
        }>
    }""")

ZEROS = build("g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }")


def linear(weights):
    """x @ weights, for any number of rows."""
    rows, columns = weights.shape
    model = parse(f"g (float[n, {rows}] x) => (float[n, {columns}] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def cache_model(cache, op, shared=()):
    """`op(arange(500), x)`, with its weights in a file, as Hugging Face's cache lays them out.

    The files that `shared` names are in the store that all its repositories have in common.
    """
    model = parse(f"g (int32[500] x) => (int32[500] y) {{ y = {op}(w, x) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(500, dtype=np.int32), "w"))
    repository = cache / "models--owner--name"
    folder = repository / "snapshots" / ("0" * 40) / "onnx"
    folder.mkdir(parents=True)
    (repository / "blobs").mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    for digit, name in enumerate(("model.onnx", "weights")):
        digest = str(digit) * 64
        blob = (folder / name).rename(repository / "blobs" / digest)
        (folder / name).symlink_to(f"../../../blobs/{digest}")
        if name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True)
            (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
            blob.rename(cache / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return folder / "model.onnx"


def external_tensor(location):
    """Four bytes of the file at `location`."""
    tensor = TensorProto(name="w", data_type=TensorProto.UINT8, dims=[4])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def models_that_name(location):
    """A model for each place where a tensor can point to a file."""
    tensor = external_tensor(location)
    constant = helper.make_node("Constant", [], ["w"], value=tensor)
    sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(4)), [4])
    plain = "g () => (uint8[4] y) { y = Identity(w) }"
    branch = "b () => (uint8[4] v) { v = Identity(w) }"
    branching = f"""g (bool c) => (uint8[4] y) {{
        y = If(c) <then_branch = {branch}, else_branch = {branch}> }}"""
    calling = """g () => (uint8[4] y) { y = local.f() }
        <domain: "local", opset_import: ["": 18]> f () => (v) { v = Identity(w) }"""
    models = {name: parse(plain) for name in ("initializer", "sparse", "attribute")}
    models |= {"subgraph": parse(branching), "function": parse(calling), "default": parse(calling)}
    models["initializer"].graph.initializer.append(tensor)
    models["sparse"].graph.sparse_initializer.append(sparse)
    models["attribute"].graph.node.insert(0, constant)
    for attribute in models["subgraph"].graph.node[0].attribute:
        attribute.g.initializer.append(tensor)
    models["function"].functions[0].node.insert(0, constant)
    models["default"].functions[0].attribute_proto.append(helper.make_attribute("a", tensor))
    return {name: model.SerializeToString() for name, model in models.items()}

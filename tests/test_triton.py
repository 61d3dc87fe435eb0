import onnx
import pytest
from google.protobuf import text_format
from support import CONFIG, cli
from tritonclient.grpc import model_config_pb2 as schema

from frcnn2trt.artefact.onnx_file import read_contract
from frcnn2trt.serve.triton_config import graph_model, render_config

TYPES = {
    onnx.TensorProto.FLOAT: schema.TYPE_FP32,
    onnx.TensorProto.INT32: schema.TYPE_INT32,
    onnx.TensorProto.UINT8: schema.TYPE_UINT8,
}


def assert_describes(config, graph):
    for declared, values in ((config.input, graph.input), (config.output, graph.output)):
        for tensor, value in zip(declared, values, strict=True):
            actual = value.type.tensor_type
            assert (tensor.name, tensor.data_type) == (value.name, TYPES[actual.elem_type])
            assert tensor.dims
            assert [-1] * bool(config.max_batch_size) + list(tensor.dims) == [
                dim.dim_value or -1 for dim in actual.shape.dim
            ]


@pytest.mark.parametrize(("variant", "max_batch"), [("ranged", 4), ("any", 4), ("camera", 0), ("fp16", 0)])
def test_the_onnx_repository_parses_and_fits_the_graph(exported, tmp_path, variant, max_batch):
    output = cli("package", exported(variant), "--triton", tmp_path, "--format", "onnx", "--name", "shapes")
    config = text_format.Parse((tmp_path / "shapes" / "config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.platform, config.max_batch_size) == ("shapes", "onnxruntime_onnx", max_batch)
    assert config.HasField("dynamic_batching") == bool(max_batch) == ("dynamic batching is off" not in output)
    assert_describes(config, onnx.load(tmp_path / "shapes" / "1" / "model.onnx").graph)
    assert not any(tensor.label_filename for tensor in config.output)
    assert (tmp_path / "shapes" / "labels.txt").read_text().split()[:2] == ["__background__", "circle"]
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert accelerator.name == "tensorrt"
    if variant == "any":
        assert accelerator.parameters["trt_profile_max_shapes"] == "images:4x3x256x256,image_sizes:4x2"


def test_the_config_for_an_engine_parses_and_fits_the_graph(exported):
    model = onnx.load(exported("plugin-ranged") / "model.onnx")
    contract = read_contract(model)
    config = text_format.Parse(
        render_config(graph_model("shapes", contract, "engine", {}), contract), schema.ModelConfig()
    )
    assert (config.platform, config.HasField("optimization")) == ("tensorrt_plan", False)
    assert_describes(config, model.graph)


def test_an_rtx_engine_is_refused_and_the_onnx_form_offered(copy_of, tmp_path):
    folder = copy_of("ranged")
    cli("build-engine", CONFIG, "--out", folder, overrides=["engine.backend=rtx"])
    output = cli("package", folder, "--triton", tmp_path / "repository", status=2)
    assert "Triton cannot load those" in output
    assert "--format onnx" in output
    assert not (tmp_path / "repository").exists()


def test_a_model_is_replaced_only_when_asked_and_its_name_stays_a_name(exported, tmp_path):
    command = ("package", exported("ranged"), "--triton", tmp_path, "--format", "onnx")
    cli(*command)
    assert "--force" in cli(*command, status=2)
    cli(*command, "--force")
    assert "will not do" in cli(*command, "--name", '../x" }', status=2)


@pytest.mark.parametrize("form", ["onnx", "python"])
def test_the_ensemble_parses_and_its_steps_fit_together(exported, tmp_path, form):
    cli("package", exported("heads"), "--triton", tmp_path, "--format", form, "--name", "m", "--encoded")
    configs = {
        path.parent.name: text_format.Parse(path.read_text(), schema.ModelConfig())
        for path in tmp_path.glob("*/*.pbtxt")
    }
    whole = configs["m_encoded"]
    assert [(each.name, each.data_type, list(each.dims)) for each in whole.input] == [
        ("image", schema.TYPE_STRING, [1])
    ]
    assert list(whole.output) == list(configs["m"].output)
    made = {each.name: (each.data_type, each.dims) for each in whole.input}
    for step in whole.ensemble_scheduling.step:
        model = configs[step.model_name]
        assert all(made[step.input_map[each.name]] == (each.data_type, each.dims) for each in model.input)
        made |= {step.output_map[each.name]: (each.data_type, each.dims) for each in model.output}
    assert all(made[each.name] == (each.data_type, each.dims) for each in whole.output)

"""The private names of TensorFlow, and of Keras on it, by what would be lost without them."""

from probe._core.private import Feature

PYTHON = "tensorflow.python"
FUNCTIONS = f"{PYTHON}.eager.polymorphic_function"
_FUNCTION = f"{FUNCTIONS}.polymorphic_function.Function"
_VARIABLE = f"{PYTHON}.ops.resource_variable_ops.ResourceVariable"
_GRAPH = f"{PYTHON}.framework.func_graph.FuncGraph"
_OPS = f"{PYTHON}.framework.ops"
_RECORD = f"{PYTHON}.eager.record"
_CONTEXT = f"{PYTHON}.eager.context"
_DEPENDENCIES = f"{PYTHON}.framework.auto_control_deps_utils"
_AUTOGRAPH_STATUS = f"{PYTHON}.autograph.core.ag_ctx"
SCALERS_2 = "tf_keras.src.mixed_precision.loss_scale_optimizer"
_AUTOCAST_2 = "tf_keras.src.mixed_precision.autocast_variable"
_HANDLES = {
    "keras.Variable()": "_value",
    f"{_AUTOCAST_2}.AutoCastVariable()": "_variable",
    f"{_VARIABLE}()": "_handle",
    f"{PYTHON}.distribute.values.DistributedValues()": "_values",
}

BARE_VARIABLES = Feature("free a finished run's variables", {f"{_VARIABLE}()": "_handle"})
REPLICAS = Feature(
    "find a replica's number without an op",
    {"tensorflow.distribute.ReplicaContext()": "_replica_id_in_sync_group"},
)
DEVICE_SCOPES = Feature("follow an eager device scope", {_CONTEXT: "context"})
PAUSING_TAPES = Feature("keep its own ops off a gradient tape", {_RECORD: "stop_recording"})
TELLING_XLA = Feature(
    "tell a compiled step from others, so all traced steps call XLA",
    {f"{PYTHON}.ops.control_flow_util": "GraphOrParentsInXlaContext"},
)
XLA_ROUTE = Feature(
    "make an XLA custom call",
    {
        "tensorflow.compiler.tf2xla.ops.gen_xla_ops": (
            "xla_call_module xla_remove_dynamic_dimension_size"
        )
    },
)
LAUNCHES = Feature(
    "see a traced step being called, which stop_on_error and the wait for a full buffer need",
    {
        "tensorflow.core.function.trace_type": "from_value",
        f"{_GRAPH}()": "_function_captures",
        "tensorflow.core.function.capture.capture_container.FunctionCaptures": "add_or_replace",
    },
)
TAPS = Feature(
    "record activations",
    {
        _RECORD: "could_possibly_record record_operation",
        f"{PYTHON}.ops.parallel_for.control_flow_ops": "_pfor_impl",
        "tensorflow.Operation": "_add_control_input",
        "tensorflow.Operation()": "_gradient_function",
    },
)
SUMS = Feature(
    "see an optimizer add up its replicas' gradients, which grad_norm needs",
    {
        "keras.src.backend.tensorflow.optimizer.TFOptimizer": "_all_reduce_sum_gradients",
        "tf_keras.optimizers.legacy.Optimizer": "_aggregate_gradients",
    },
)
FINISHED_GRAPHS = Feature(
    "go over a traced step, to keep the last bit of each weight and the order of parallel taps",
    {
        _GRAPH: "_add_scope_exit_callback _create_op_internal",
        "tensorflow.Operation": (
            "_update_input _add_control_input _remove_all_control_inputs _set_device"
        ),
    },
)
SEEDS = Feature(
    "give new seeds to a step that is traced again", {f"{PYTHON}.framework.random_seed": "get_seed"}
)
LOGITS = Feature(
    "show a loss the logits behind a tapped softmax",
    {
        "keras.activations.softmax()": "_keras_logits",
        "tf_keras.src.backend._get_logits()": "_keras_logits",
    },
)
WEIGHTS = Feature(
    "record weights",
    {**_HANDLES, _OPS: "set_int_list_attr", _DEPENDENCIES: "READ_ONLY_RESOURCE_INPUTS_ATTR"},
)
AUTOGRAPH = Feature(
    "pass a watched step through AutoGraph",
    {_AUTOGRAPH_STATUS: "control_status_ctx", f"{PYTHON}.autograph.impl.api": "tf_convert"},
)
RETRACING = Feature("watch a train_step that is a tf.function", {_FUNCTION: "_clone"})
SAVING = Feature(
    "keep its ops out of a SavedModel",
    {
        f"{PYTHON}.saved_model.save_context": "in_save_context",
        f"{PYTHON}.saved_model.signature_serialization": "canonicalize_signatures",
        f"{PYTHON}.saved_model.save": "_build_meta_graph",
        f"{PYTHON}.saved_model.save._AugmentedGraphView": "_maybe_uncache_variable_captures",
        f"{FUNCTIONS}.concrete_function": "ConcreteFunction",
        _FUNCTION: "_clone",
    },
)
SCALER = Feature(
    "measure the loss scale",
    {
        "tensorflow.__internal__.distribute": "strategy_supports_no_merge_call",
        "tensorflow.__internal__.tracking.Trackable": "_track_trackable _trackable_children",
    },
)
SCALE_2 = Feature(
    "read Keras 2's loss scale",
    {
        f"{SCALERS_2}.LossScaleOptimizerV3()": "_loss_scale",
        f"{SCALERS_2}.LossScaleOptimizer()": "_loss_scale",
    },
)
SCALER_2 = Feature(
    "measure the loss scale in Keras 2",
    {
        SCALERS_2: "_maybe_warn_about_scaling",
        f"{SCALERS_2}._DynamicLossScaleState": "_add_weight",
        f"{SCALERS_2}.LossScaleOptimizerV3()": (
            "_loss_scale _loss_has_been_scaled _gradients_have_been_unscaled"
        ),
        "tf_keras.optimizers.legacy.Optimizer": (
            "_transform_unaggregated_gradients _aggregate_gradients"
        ),
    },
)
REPLAY = Feature(
    "replay a step",
    {
        **_HANDLES,
        _AUTOGRAPH_STATUS: "ControlStatusCtx Status",
        _CONTEXT: "context anonymous_name get_function_def remove_function",
        _DEPENDENCIES: "get_read_only_resource_input_indices_graph",
        _GRAPH: "_create_op_internal _get_function",
        f"{_GRAPH}()": "_functions",
        _FUNCTION: "_clone",
        f"{_FUNCTION}()": "_jit_compile _autograph _experimental_autograph_options",
        _OPS: "Graph _create_graph_constant _gradient_registry",
        f"{_OPS}.EagerTensor": "_numpy _handle_data",
        _RECORD: "record_operation",
        f"{FUNCTIONS}.autograph_util": "py_func_from_autograph",
        f"{FUNCTIONS}.concrete_function.ConcreteFunction": "_call_flat",
        f"{PYTHON}.data.ops.iterator_ops": "OwnedIterator",
        f"{PYTHON}.eager.execute": "execute record_gradient",
        f"{PYTHON}.framework.function_def_to_graph": "function_def_to_graph",
        f"{PYTHON}.framework.op_def_registry": "get",
        f"{PYTHON}.ops.resource_variable_ops.BaseResourceVariable": "handle",
        "tensorflow.Tensor": "_disallow",
        "keras.layers.Layer()": "_loss_ids _losses",
        "keras.optimizers.Optimizer": "_backend_apply_gradients",
        f"{SCALERS_2}._DynamicLossScaleState()": "_weights",
        "tf_keras.layers.Layer()": "_thread_local",
        "tf_keras.Model()": "_steps_per_execution",
        "tf_keras.optimizers.legacy.Optimizer": "_create_all_weights",
    },
)
CATCHING = Feature(
    "catch the failing step",
    {
        _CONTEXT: "context",
        f"{_CONTEXT}.Context": "op_callbacks scope_name",
        _GRAPH: "_add_function_recursive _is_function",
        _OPS: "uid",
        f"{_OPS}.EagerTensor": "_id",
        f"{FUNCTIONS}.atomic_function.AtomicFunction": "call_flat children graph",
        f"{PYTHON}.framework.constant_op": "convert_to_eager_tensor",
        f"{PYTHON}.framework.op_def_library": "value_to_attr_value",
        f"{PYTHON}.ops.handle_data_util": "copy_handle_data",
        f"{PYTHON}.ops.script_ops": "FuncRegistry",
        f"{PYTHON}.pywrap_tfe": "TFE_Py_FastPathExecute",
        f"{_VARIABLE}()": "_parent_trackable",
        "tensorflow.__internal__": "CompositeTensor EagerTensor",
        "tensorflow.__internal__.saved_model": "decode_proto encode_structure",
        "tensorflow.core.protobuf.struct_pb2": "StructuredValue",
        "tensorflow.saved_model.experimental.TrackableResource()": "_resource_handle",
        "tf_keras.layers.Layer()": "_autocast _callable_losses",
    },
)
PLANS = Feature(
    "make or apply a plan",
    {
        f"{PYTHON}.ops.gen_random_ops": "random_uniform random_standard_normal truncated_normal",
        f"{PYTHON}.ops.gen_stateless_random_ops_v2": (
            "stateless_random_uniform_v2 stateless_random_normal_v2 stateless_truncated_normal_v2"
        ),
        "tensorflow.__internal__.autograph": "tf_convert control_status_ctx",
        "tensorflow.__internal__.decorator": "make_decorator",
        "keras.Function()": "_nodes_by_depth",
        "keras.KerasTensor()": "_dtype",
        "keras.layers.Layer()": (
            "_flatten_layers _dtype_policy _trainable_variables _non_trainable_variables"
        ),
        "keras.Model()": "_compile_config",
        "keras.Operation()": "_auto_config _inbound_nodes _outbound_nodes",
        "keras.Sequential()": "_functional",
        "keras.src.ops.node.Node()": "_keras_history",
        "keras.Variable()": "_value _dtype",
        _AUTOCAST_2: "create_autocast_variable",
        "tf_keras.layers.Layer()": (
            "_flatten_layers _dtype_policy _compute_dtype_object _autocast _should_use_autograph "
            "_trainable_weights _non_trainable_weights"
        ),
        "tf_keras.Model()": "_compile_config",
        "tf_keras.src.engine.keras_tensor.KerasTensor()": "_type_spec",
        f"{SCALERS_2}._DynamicLossScaleState()": "_initial_loss_scale",
        f"{SCALERS_2}.LossScaleOptimizerV3()": "_loss_scale _is_wrapped_by_loss_scale_optimizer",
    },
)
CLONING = Feature(
    "give a clone its model's planned loss scale",
    {
        f"{package}.src.models.cloning": "_clone_sequential_model _clone_functional_model"
        for package in ("keras", "tf_keras")
    },
)

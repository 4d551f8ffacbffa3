import socket
from concurrent.futures import ThreadPoolExecutor

import probe
from tests.processes import python

CACHED = """
import sys
sys.modules["tensorflow"] = None
import jax, probe
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
mesh = jax.make_mesh((4,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.device_put(jax.numpy.ones(8), jax.NamedSharding(mesh, jax.P("a")))
for name in sys.argv[2:]:
    with probe.Probe() as watcher:
        lowered = jax.jit(lambda x: watcher.record({name: x})).lower(x)
        hits.clear()
        lowered.compile()(x)
    run = watcher.history()
    print(*run.names, run[run.names[0]].size[0], "restored" if any(hits) else "compiled")
"""


def test_a_step_from_the_persistent_cache_writes_to_its_own_names(tmp_path):
    first = python("-c", CACHED, tmp_path, "a", "b").stdout.splitlines()
    assert first == ["grad/a 8 compiled", "grad/b 8 compiled"]
    second = python("-c", CACHED, tmp_path, "c", "b", "a", "a").stdout.splitlines()
    assert second == [
        "grad/c 8 compiled",
        "grad/b 8 restored",
        "grad/a 8 restored",
        "grad/a 8 compiled",
    ]


def test_importing_probe_and_making_one_loads_no_framework():
    code = (
        "import sys, probe; probe.Probe(); print(*{'jax', 'keras', 'tensorflow'} & {*sys.modules})"
    )
    assert python("-c", code).stdout == "\n"


WORKER = """
import sys, jax, numpy as np, probe
port, rank, logdir = sys.argv[1:]
jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(rank))
mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
def put(spec):
    whole = np.arange(8, dtype=np.float32)
    return jax.make_array_from_callback((8,), jax.NamedSharding(mesh, spec), whole.__getitem__)
watcher = probe.Probe(logdir=logdir)
step = jax.jit(lambda arrays: watcher.record(arrays, loss=2.0))
for _ in range(3):
    step([put(jax.P()), put(jax.P("a")), put(jax.P("b"))])
assert len(watcher.history().steps) == 3 and "grad_norm" not in watcher.logs()
"""


def test_the_processes_of_a_job_share_a_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        work = lambda rank: python("-c", WORKER, port, rank, tmp_path, JAX_NUM_CPU_DEVICES="2")  # noqa: E731
        list(pool.map(work, range(2)))
    (run,) = probe.runs(tmp_path)
    assert (run.replicas, run.loss.tolist()) == ([0, 1, 2, 3], [2, 2, 2])
    assert [run[name].size.tolist() for name in run.names] == [[8] * 3] * 3
    assert [run[name].zeros.tolist() for name in run.names] == [[1] * 3] * 3

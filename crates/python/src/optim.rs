//! isotrain's optimizers for Python, and Python's for the engine.

use std::sync::{Arc, Mutex};

use isotrain::{Adam, NamedTensors, Optimizer, ParamGroups, Parameters, Result, Sgd};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::errors::{engine, lock, python};
use crate::parallel::Net;
use crate::tensors::{Named, from_python, to_python};

/// Clones share the optimizer, so that a hook can set the rate of one that a runner holds.
#[pyclass(module = "isotrain._native", frozen, from_py_object)]
#[derive(Clone)]
pub struct NativeOptimizer(Arc<Mutex<dyn Optimizer + Send>>);

/// Multipliers of the rate and the decay by prefix, and whether biases and norms decay.
type Groups = (Vec<(String, f64, f64)>, bool);

fn groups((rules, decay_vectors): Groups) -> ParamGroups {
    let groups = rules
        .iter()
        .fold(ParamGroups::new(), |groups, (prefix, lr, decay)| groups.scale(prefix, *lr, *decay));
    if decay_vectors { groups } else { groups.no_decay_on_biases_and_norms() }
}

#[pymethods]
impl NativeOptimizer {
    #[staticmethod]
    fn sgd(lr: f64, momentum: f64, decay: f64, nesterov: bool, rules: Groups) -> Self {
        let sgd =
            Sgd::new(lr).with_momentum(momentum).with_weight_decay(decay).with_nesterov(nesterov);
        Self(Arc::new(Mutex::new(sgd.with_groups(groups(rules)))))
    }

    #[staticmethod]
    fn adam(
        lr: f64,
        betas: (f64, f64),
        eps: f64,
        decay: f64,
        decoupled: bool,
        rules: Groups,
    ) -> Self {
        let adam =
            if decoupled { Adam::adamw(lr, decay) } else { Adam::new(lr).with_weight_decay(decay) };
        Self(Arc::new(Mutex::new(
            adam.with_betas(betas.0, betas.1).with_eps(eps).with_groups(groups(rules)),
        )))
    }

    fn settings(&self) -> (f64, f64) {
        (self.lr(), self.momentum())
    }

    fn set(&self, lr: f64, momentum: f64) {
        let mut inner = lock(&self.0);
        inner.set_lr(lr);
        inner.set_momentum(momentum);
    }

    fn update(&self, py: Python, net: &Net) -> PyResult<()> {
        net.with(py, |net| lock(&self.0).step(net.parameters()))
    }

    fn save(&self, py: Python) -> PyResult<Named> {
        engine(py, || Ok(to_python(&self.state()?)))
    }

    fn load(&self, py: Python, net: &Net, state: Named) -> PyResult<()> {
        net.with(py, move |net| lock(&self.0).load_state(net.parameters(), &from_python(state)))
    }
}

impl Optimizer for NativeOptimizer {
    fn step(&mut self, parameters: &Parameters) -> Result<()> {
        lock(&self.0).step(parameters)
    }

    fn lr(&self) -> f64 {
        lock(&self.0).lr()
    }

    fn set_lr(&mut self, lr: f64) {
        lock(&self.0).set_lr(lr);
    }

    fn momentum(&self) -> f64 {
        lock(&self.0).momentum()
    }

    fn set_momentum(&mut self, momentum: f64) {
        lock(&self.0).set_momentum(momentum);
    }

    fn state(&self) -> Result<NamedTensors> {
        lock(&self.0).state()
    }

    fn load_state(&mut self, parameters: &Parameters, state: &NamedTensors) -> Result<()> {
        lock(&self.0).load_state(parameters, state)
    }

    fn describe(&self) -> String {
        lock(&self.0).describe()
    }

    fn is_fused(&self, parameters: &Parameters) -> bool {
        lock(&self.0).is_fused(parameters)
    }
}

/// Holds an `isotrain._torch_optim.Adapter`.
#[derive(FromPyObject)]
pub struct TorchOptimizer(Py<PyAny>);

impl TorchOptimizer {
    fn call(&self, method: &str, args: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        python(|py| self.0.call_method1(py, method, args).map(drop))
    }

    /// The trait leaves no room for an exception, which the next step raises.
    fn number(&self, name: &str) -> f64 {
        python(|py| self.0.bind(py).call_method1("get", (name,))?.extract()).unwrap_or(f64::NAN)
    }
}

impl Optimizer for TorchOptimizer {
    fn step(&mut self, _: &Parameters) -> Result<()> {
        self.call("step", ())
    }

    fn lr(&self) -> f64 {
        self.number("lr")
    }

    fn set_lr(&mut self, lr: f64) {
        let _ = self.call("set", ("lr", lr));
    }

    fn momentum(&self) -> f64 {
        self.number("momentum")
    }

    fn set_momentum(&mut self, momentum: f64) {
        let _ = self.call("set", ("momentum", momentum));
    }

    fn state(&self) -> Result<NamedTensors> {
        python(|py| self.0.bind(py).call_method0("save")?.extract().map(from_python))
    }

    fn load_state(&mut self, _: &Parameters, state: &NamedTensors) -> Result<()> {
        self.call("load", (to_python(state),))
    }

    fn describe(&self) -> String {
        python(|py| self.0.bind(py).getattr("description")?.extract()).unwrap_or_default()
    }
}

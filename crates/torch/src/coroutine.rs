//! A function that can pause anywhere, also inside libtorch's backward pass.
//!
//! It runs on a thread of its own, since libtorch keeps its state for each thread. A tensor is not
//! `Sync`, so no model is: this is sound only because the two threads never run at once.

use std::io;
use std::marker::PhantomData;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, Scope, ScopedJoinHandle};

/// The size of a main thread's stack, on which a step would otherwise run.
const STACK_BYTES: usize = 8 << 20;

/// A value that moves to the coroutine's thread, or back.
struct AssertSend<T>(T);

// SAFETY: what is not `Send` or `Sync` is so because two threads could reach it at once. Here the
// caller is blocked from before the coroutine runs until after it has paused, or until its thread has
// been joined, thread-local destructors included; and the channels order their accesses. `Coroutine`
// and `Pause` cannot go to a third thread. The two thus act as one thread with two stacks. That leaves a
// value which its system ties to one thread, such as a held pthread mutex. The docs of the engine's
// `CrossShard` say that a step must not use one from outside itself.
unsafe impl<T> Send for AssertSend<T> {}

impl<T> AssertSend<T> {
    fn into_inner(self) -> T {
        self.0
    }
}

/// Where a coroutine has got to.
pub enum Progress<Q, T> {
    /// It waits for the answer to a question.
    Paused(Q),
    /// It has returned.
    Done(T),
}

/// Lets a coroutine ask its caller a question `Q`, and wait for the answer `A`.
pub struct Pause<Q, A> {
    questions: Sender<Option<Q>>,
    answers: Receiver<A>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl<Q, A> Pause<Q, A> {
    /// Gives `None` if the coroutine has been dropped. It should then return.
    pub fn ask(&self, question: Q) -> Option<A> {
        self.questions.send(Some(question)).ok()?;
        self.answers.recv().ok()
    }
}

/// A function on another thread, which runs only while a call of this type blocks.
pub struct Coroutine<'scope, Q, A, T> {
    /// `None` comes when the function has ended.
    questions: Receiver<Option<Q>>,
    answers: Option<Sender<A>>,
    thread: Option<ScopedJoinHandle<'scope, AssertSend<T>>>,
    stays_on_its_thread: PhantomData<*const ()>,
}

/// Tells the caller that the function has ended, also by a panic.
struct Ending<Q>(Sender<Option<Q>>);

impl<Q> Drop for Ending<Q> {
    fn drop(&mut self) {
        let _ = self.0.send(None);
    }
}

impl<'scope, Q: Send + 'scope, A: Send + 'scope, T: 'scope> Coroutine<'scope, Q, A, T> {
    /// Runs `work` until it pauses or returns.
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        work: impl FnOnce(Pause<Q, A>) -> T + 'scope,
    ) -> io::Result<(Self, Progress<Q, T>)> {
        let ((ask, questions), (answer, answers)) = (channel(), channel());
        let work = AssertSend(work);
        let thread = Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
            let _ending = Ending(ask.clone());
            let pause = Pause { questions: ask, answers, stays_on_its_thread: PhantomData };
            AssertSend(work.into_inner()(pause))
        })?;
        let mut started = Self {
            questions,
            answers: Some(answer),
            thread: Some(thread),
            stays_on_its_thread: PhantomData,
        };
        let progress = started.wait();
        Ok((started, progress))
    }

    /// Runs it until it pauses again or returns. It panics unless the coroutine is paused.
    pub fn resume(&mut self, answer: A) -> Progress<Q, T> {
        let _ = self.answers.as_ref().expect("the coroutine is paused").send(answer);
        self.wait()
    }

    fn wait(&mut self) -> Progress<Q, T> {
        if let Ok(Some(question)) = self.questions.recv() {
            return Progress::Paused(question);
        }
        self.answers = None;
        match self.thread.take().expect("it was running").join() {
            Ok(result) => Progress::Done(result.into_inner()),
            Err(panic) => std::panic::resume_unwind(panic),
        }
    }
}

impl<Q, A, T> Drop for Coroutine<'_, Q, A, T> {
    fn drop(&mut self) {
        self.answers = None;
        drop(self.thread.take().map(ScopedJoinHandle::join));
    }
}

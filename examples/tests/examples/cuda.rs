//! A build with CUDA starts only beside a driver: a real one, or the stand-in.

use crate::{assert_all, run};

#[test]
fn allreduce_cuda_sums_on_the_gpu() {
    let ranks = run("allreduce_cuda", 3, |command| command.arg("1M"));
    if ranks[0].text.contains("no GPU") {
        return ibcomm_testing::skip("cuda", "no GPU");
    }
    assert_all(&ranks, 0, "of 3: OK, 262144 f32 on GPU ");
    let ranks = run("allreduce_cuda", 2, |command| command.arg("100T"));
    assert_all(&ranks, 1, "cannot allocate 100T on GPU");
}

#[test]
fn allreduce_cuda_says_when_there_is_no_gpu() {
    let hidden = [("CUDA_VISIBLE_DEVICES", ""), ("IBCOMM_STAND_IN_GPUS", "0")];
    assert_all(&run("allreduce_cuda", 2, |command| command.envs(hidden)), 1, "no GPU");
}

//! Faulty kernels fail, with a message that says where.

use std::sync::LazyLock;

use super::{KernelCall, Module, call, compile, download, load, upload};

static KERNELS: LazyLock<&Module> = LazyLock::new(|| compile(include_str!("faults.cu")));

#[test]
fn each_fault_is_named_and_placed() {
    for (name, parts) in [
        ("past_global", &["4 bytes at offset 256 of an allocation of 256", "thread 63", "test.cu:1)"][..]),
        ("misaligned", &["4 past a multiple of 8"]),
        ("past_shared", &["offset 252 of 252 bytes of shared memory", "thread 63"]),
        ("missing_barrier", &["this write to shared memory", "after the read by block [0, 0, 0], warp 0"]),
        ("blocks_collide", &["this read of an allocation", "after the write by block [0, 0, 0]"]),
        ("tile_over_mbarrier", &["the mbarrier at offset 0 has been overwritten"]),
        ("barrier_too_large", &["deadlock", "warps [0, 1]", "`bar.sync`"]),
        ("endless_spin", &["deadlock"]),
        ("traps", &["trapped"]),
        ("too_few_bytes", &["wrong byte count", "expects 16 bytes and was sent 32"]),
        ("too_many_bytes", &["deadlock", "expects 48 bytes and was sent 32"]),
        ("waits_behind_predecessor", &["a bounded wait lasts as long as an earlier kernel runs", "warps [1]"]),
        ("missing_proxy_fence", &["no fence.proxy.async"]),
    ] {
        let message = call(&KERNELS, name, 2, 64, &[upload(&[0; 64])]).run(None).expect_err(name).message;
        assert!(message.starts_with(name) && parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn an_asynchronous_result_is_nan_until_it_is_waited_for() {
    for (name, threads) in [("product_before_and_after_wait", 128), ("copy_before_and_after_wait", 1)] {
        let out = upload(&[1.0_f32, 1.0, 0.0]);
        call(&KERNELS, name, 1, threads, &[out]).run(None).unwrap();
        let results = download::<f32>(out, 2);
        assert!(results[0].is_nan() && results[1] == 0.0, "{name}: {results:?}");
    }
}

#[test]
fn a_dependent_launch_must_wait_before_it_touches_its_predecessors_output() {
    let after_increment = |name| {
        let value = upload(&[0]);
        let dependent = |name| KernelCall { is_dependent: true, ..call(&KERNELS, name, 1, 1, &[value]) };
        let overlap = dependent("increment").run(None).unwrap();
        dependent(name).run(Some(overlap)).map(|_| download::<i32>(value, 1)[0]).map_err(|error| error.message)
    };
    assert_eq!(after_increment("increment"), Ok(2));
    assert!(after_increment("write_early").unwrap_err().contains("a global write before griddepcontrol.wait"));
    assert!(after_increment("read_early").unwrap_err().contains("a read, before griddepcontrol.wait"));
}

#[test]
fn a_block_must_wait_for_another_blocks_arrival_before_it_ends() {
    let run = |name| KernelCall { cluster: [2, 1, 1], ..call(&KERNELS, name, 2, 1, &[]) }.run(None).map(drop);
    run("ends_after_arrival").unwrap();
    assert!(run("ends_before_arrival").unwrap_err().message.contains("without waiting for what another sent"));
}

#[test]
fn launches_beyond_the_cards_limits_are_refused() {
    let fine = call(&KERNELS, "traps", 6, 1024, &[0]);
    assert!(fine.check().is_ok());
    assert!(KernelCall { block: [1025, 1, 1], ..fine.clone() }.check().is_err());
    assert!(KernelCall { grid: [0, 1, 1], ..fine.clone() }.check().is_err());
    assert!(KernelCall { cluster: [4, 1, 1], ..fine.clone() }.check().is_err());
    assert!(KernelCall { dynamic_shared: 49 << 10, ..fine }.check().is_err());
}

#[test]
fn an_unknown_instruction_or_modifier_is_an_error_that_names_it() {
    let error = load(".entry k() {\n.reg .b32 r;\nvadd2.u32 r, r, r;\nadd.sat.s32 r, r, r;\n}").err().unwrap();
    assert!(error.message.contains("`vadd2.u32` at PTX line 3") && error.message.contains("`add.sat.s32`"));
}

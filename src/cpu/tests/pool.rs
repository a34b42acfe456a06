//! The spin pool.

use std::thread;

use kiln_cpu::ThreadPool;

#[test]
fn each_item_is_done_once_by_no_more_threads_than_the_limit() {
    let mut pool = ThreadPool::new(6).unwrap();
    for round in 0..300 {
        let (limit, items) = (1 + round % 6, round % 41);
        let done = std::sync::Mutex::new(Vec::new());
        pool.limit(limit);
        pool.run(items, &|item, _| {
            thread::yield_now();
            done.lock().unwrap().push((item, thread::current().id()));
        });
        let (mut done, threads): (Vec<_>, std::collections::HashSet<_>) =
            done.into_inner().unwrap().into_iter().unzip();
        done.sort_unstable();
        assert!(done.into_iter().eq(0..items) && threads.len() <= limit);
    }
}

#[test]
fn each_thread_can_be_given_work_of_its_own() {
    let mut pool = ThreadPool::new(4).unwrap();
    for limit in [4, 1, 3, 4] {
        let names = std::sync::Mutex::new(vec![None; limit]);
        pool.limit(limit);
        pool.on_each_thread(&|index| {
            names.lock().unwrap()[index] = thread::current().name().map(str::to_owned);
        });
        let workers = (1..limit).map(|index| Some(format!("kiln-{index}")));
        let caller = thread::current().name().map(str::to_owned);
        assert!((names.into_inner().unwrap().into_iter()).eq([caller].into_iter().chain(workers)));
    }
}

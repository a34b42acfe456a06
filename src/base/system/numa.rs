//! The machine's NUMA nodes: sets of processors that are close to one part of the memory. Only Linux
//! is asked about them.

use std::fs::read_to_string;

use super::{allowed_processors, parse_list};

/// The processors of one node that this process may use.
#[derive(Clone, Debug, PartialEq)]
pub struct NumaNode(Vec<usize>);

impl NumaNode {
    /// The nodes on which the process may run. It is empty where the system does not say.
    pub fn all() -> Vec<Self> {
        Self::all_from(|path| read_to_string(path).unwrap_or_default())
    }

    fn all_from(read: impl Fn(&str) -> String) -> Vec<Self> {
        let allowed = allowed_processors(&read("/proc/self/status")).unwrap_or_default();
        let list = |name: &str| {
            parse_list(&read(&format!("/sys/devices/system/node/{name}"))).unwrap_or_default()
        };
        let nodes = list("online").into_iter().map(|node| {
            let mut own = list(&format!("node{node}/cpulist"));
            own.retain(|processor| allowed.contains(processor));
            Self(own)
        });
        nodes.filter(|node| !node.0.is_empty()).collect()
    }

    pub fn processors(&self) -> usize {
        self.0.len()
    }

    /// Keeps the calling thread on this node. A failure leaves it free to run anywhere.
    pub fn bind_thread(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: a set of zeros is valid, every index is within it, and the call gets its size.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            for &processor in self
                .0
                .iter()
                .filter(|&&it| it < 8 * size_of::<libc::cpu_set_t>())
            {
                libc::CPU_SET(processor, &mut set);
            }
            libc::sched_setaffinity(0, size_of_val(&set), &set);
        }
    }
}

#[test]
fn a_node_counts_only_if_the_process_may_run_on_it() {
    let nodes = |allowed: &str| {
        NumaNode::all_from(|path| match path.rsplit_once("/node/").map(|it| it.1) {
            Some("online") => "0-1,3\n".into(),
            Some("node0/cpulist") => "0-1,4-5\n".into(),
            Some("node1/cpulist") => "2-3,6-7\n".into(),
            Some(_) => "\n".into(),
            None => format!("Cpus_allowed_list:\t{allowed}\n"),
        })
    };
    assert_eq!(nodes("1-4"), [NumaNode(vec![1, 4]), NumaNode(vec![2, 3])]);
    assert_eq!(nodes("6"), [NumaNode(vec![6])]);
    assert_eq!(NumaNode::all_from(|_| String::new()), []);
}

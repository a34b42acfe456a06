//! Counts the cores of the fastest kind, on a processor that has several kinds.

#[cfg(target_os = "macos")]
pub fn count() -> Option<usize> {
    let (mut cores, mut size) = (0_i32, size_of::<i32>());
    // SAFETY: the name ends in NUL, and the system writes at most `size` bytes to `cores`.
    let status = unsafe {
        let name = c"hw.perflevel0.physicalcpu".as_ptr();
        libc::sysctlbyname(
            name,
            (&raw mut cores).cast(),
            &mut size,
            std::ptr::null_mut(),
            0,
        )
    };
    (status == 0 && cores > 0).then_some(cores as usize)
}

#[cfg(windows)]
pub fn count() -> Option<usize> {
    use windows_sys::Win32::System::SystemInformation::{
        GetLogicalProcessorInformationEx, RelationProcessorCore,
    };

    // A record takes 48 bytes, so this has room for over a thousand cores.
    let mut records = vec![0_u64; 8 << 10];
    let mut size = size_of_val(&records[..]) as u32;
    // SAFETY: the buffer is aligned for the records, and the system writes at most `size` bytes.
    let is_filled = unsafe {
        GetLogicalProcessorInformationEx(
            RelationProcessorCore,
            records.as_mut_ptr().cast(),
            &mut size,
        )
    };
    let bytes = Vec::from_iter(records.into_iter().flat_map(u64::to_ne_bytes));
    count_fastest(bytes.get(..size as usize).filter(|_| is_filled != 0)?)
}

/// Reads a `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX` for each core. It has its own size at byte 4,
/// and at byte 9 the core's efficiency class, which is higher for a faster one.
#[cfg(any(windows, test))]
fn count_fastest(mut records: &[u8]) -> Option<usize> {
    let mut classes = Vec::new();
    while !records.is_empty() {
        let size = u32::from_le_bytes(*records.get(4..)?.first_chunk()?);
        classes.push(*records.split_off(..size as usize)?.get(9)?);
    }
    let fastest = classes.iter().max()?;
    Some(classes.iter().filter(|class| *class == fastest).count())
}

#[cfg(not(any(windows, target_os = "macos")))]
pub fn count() -> Option<usize> {
    None
}

#[test]
fn only_the_highest_efficiency_class_counts() {
    let record = |class: u8| [&[0, 0, 0, 0, 48, 0, 0, 0, 1, class][..], &[0; 38]].concat();
    assert_eq!(
        count_fastest(&[1, 1, 0, 0, 0].map(record).concat()),
        Some(2)
    );
    assert_eq!(count_fastest(&[0, 0, 0].map(record).concat()), Some(3));
    assert_eq!(count_fastest(&[0; 48]), None);
}

#![no_main]

kiln_fuzz::target!(kiln::fuzz::BATCH);

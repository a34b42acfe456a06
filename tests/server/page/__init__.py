"""The chat page, in headless browsers. As a package, it closes them before the other tests run."""

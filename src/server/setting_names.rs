//! How the server's messages refer to its settings.

/// What the front end calls each setting that a message may tell the user to change.
pub struct SettingNames {
    pub host: &'static str,
    pub port: &'static str,
    pub api_key: &'static str,
    pub allowed_origins: &'static str,
    pub allowed_hosts: &'static str,
    pub allow_pull: &'static str,
    pub allow_manage: &'static str,
    pub upload_limit: &'static str,
    pub drain_timeout: &'static str,
    /// The setting that gives a model the name by which clients choose it.
    pub alias: &'static str,
    pub no_slots: &'static str,
    pub slot_folder: &'static str,
    pub chat_template: &'static str,
}

impl SettingNames {
    /// For a [`LocalServer`](crate::LocalServer), whose messages mention only the template.
    pub const fn local(chat_template: &'static str) -> Self {
        const NONE: &str = "`kiln serve`";
        Self {
            host: NONE,
            port: NONE,
            api_key: NONE,
            allowed_origins: NONE,
            allowed_hosts: NONE,
            allow_pull: NONE,
            allow_manage: NONE,
            upload_limit: NONE,
            drain_timeout: NONE,
            alias: NONE,
            no_slots: NONE,
            slot_folder: NONE,
            chat_template,
        }
    }
}

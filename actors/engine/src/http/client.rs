use std::time::Duration;

use reqwest::{Client, redirect};
use tokio::sync::OnceCell;

use super::failure;
use crate::{EngineError, ErrorKind};

/// The client that all engines of one kind of address share. It is made on first use, so a node that talks to no TLS
/// provider never reads the system's root certificates, and needs none.
pub(super) async fn shared(tls: bool, loopback: bool) -> Result<&'static Client, EngineError> {
    static CLIENTS: [[OnceCell<Client>; 2]; 2] = [const { [const { OnceCell::const_new() }; 2] }; 2];
    let fail = |cause| EngineError::new(ErrorKind::Connection, format!("cannot set up HTTP: {cause}"));
    let make = || async {
        let built = tokio::task::spawn_blocking(move || build(tls, loopback)).await;
        built.map_err(|error| fail(error.to_string()))?.map_err(|error| fail(failure::cause(error)))
    };
    CLIENTS[usize::from(tls)][usize::from(loopback)].get_or_try_init(make).await
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but needs only a C compiler to build")]
fn build(tls: bool, loopback: bool) -> reqwest::Result<Client> {
    // An error means that the process has chosen a provider already, which serves as well.
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Client::builder()
        .user_agent(concat!("fascicle/", env!("CARGO_PKG_VERSION")))
        // A redirect would carry the conversation, and a key in any header but `Authorization`, to another server.
        .redirect(redirect::Policy::none())
        // HTTP/2 would put all calls on one connection, where those past the server's limit on streams wait.
        .http1_only()
        .connect_timeout(Duration::from_secs(20));
    if !tls {
        builder = builder.tls_certs_only([]);
    }
    if loopback {
        builder = builder.no_proxy();
    }
    builder.build()
}

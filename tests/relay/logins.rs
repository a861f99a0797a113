//! Accounts and certificates that the relay logs in with, or explains.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use testkit::{Database, FakeLogin, Mysql, RelayCommand, Stack, TestCertificate};

use crate::{
    commands::doctor::doctor,
    outbox::refusal,
    probes::*,
    support::{stack, stack_on},
};

async fn stack_with(certificate: &TestCertificate) -> Stack {
    let server = Mysql::dedicated()
        .flag(format!("--ssl-cert={}", certificate.certificate_file().display()))
        .flag(format!("--ssl-key={}", certificate.key_file().display()));
    stack_on(&server.start().await).await
}

fn at(stack: &Stack, url: String, parameters: &str) -> RelayCommand {
    without_polling(stack).set("database.url", format!("{url}?{parameters}"))
}

#[tokio::test]
async fn an_account_that_cannot_log_in_stops_the_start_with_the_alter_user_that_mends_it() {
    let server = Mysql::dedicated().flag("--loose-disconnect-on-expired-password=ON");
    let stack = stack_on(&server.start().await).await;
    let (db, password) = (&stack.db, Database::PASSWORD);
    let mut accounts = vec![("PASSWORD EXPIRE".to_owned(), "has expired")];
    if !db.server().is_mariadb() {
        accounts.push((format!("IDENTIFIED WITH sha256_password BY '{password}'"), "sha256_password"));
    }
    for (change, cause) in accounts {
        db.execute(&format!("ALTER USER {} {change}", db.name())).await;

        let said = refusal(&stack.relay()).await;
        let report = doctor(&stack.relay()).await;

        let fix = report.finds("error", "connection", cause);
        assert!(said.contains(cause) && said.contains(fix) && !said.contains(password), "{said}");
        let statement = &fix[fix.find("ALTER USER").unwrap()..fix.find("'...'").unwrap()];
        db.execute(&format!("{statement}'{password}'")).await;
        doctor(&stack.relay()).await.assert_clean();
    }
}

#[tokio::test]
async fn the_password_goes_in_clear_text_only_inside_tls() {
    let (stack, certificate) = (stack().await, TestCertificate::for_names(&["127.0.0.1"]));
    let with_tls = FakeLogin::asking_for("mysql_clear_password", Some(&certificate));
    let without_tls = FakeLogin::asking_for("mysql_clear_password", None);

    for (server, mode) in [(&with_tls, "ssl-mode=DISABLED"), (&without_tls, "ssl-mode=PREFERRED")] {
        let said = refusal(&at(&stack, stack.db.url_via(server.address()), mode)).await;
        assert!(said.contains("there is no TLS") && said.contains("ALTER USER"), "{said}");
        assert!(server.answers().is_empty());
    }

    refusal(&at(&stack, stack.db.url_via(with_tls.address()), "ssl-mode=REQUIRED")).await;
    assert_eq!(with_tls.answers(), [format!("{}\0", Database::PASSWORD).into_bytes()]);
}

#[tokio::test]
async fn mariadbs_signing_plugins_are_answered_and_other_plugins_are_named() {
    let stack = stack().await;
    for (plugin, answer_length) in [("client_ed25519", 64), ("parsec", 96)] {
        let server = FakeLogin::asking_for(plugin, None);
        let said = refusal(&via(stack.relay(), &stack.db, server.address())).await;
        assert!(said.contains("Access denied"), "{said}");
        assert_eq!(server.answers()[0].len(), answer_length);

        let no_password = stack.db.url_via(server.address()).replace(Database::PASSWORD, "");
        assert!(refusal(&stack.relay().set("database.url", no_password)).await.contains("cannot log in"));
    }
    for plugin in ["dialog", "authentication_ldap_sasl_client", "mysql_old_password"] {
        let server = FakeLogin::asking_for(plugin, None);
        let said = refusal(&via(stack.relay(), &stack.db, server.address())).await;
        assert!(said.contains(plugin) && said.contains("ALTER USER"), "{said}");
    }
}

#[tokio::test]
async fn verify_ca_takes_a_certificate_for_any_name_but_only_from_that_authority() {
    let stranger = TestCertificate::for_names(&["127.0.0.1"]);
    // Cloud SQL's certificates, and those that MySQL makes for itself, have no subjectAltName.
    for names in [&[][..], &["elsewhere.example"]] {
        let ours = TestCertificate::for_names(names);
        let stack = stack_with(&ours).await;
        let member = stack.db.add_member("token").await;
        stack.db.execute(&format!("ALTER USER {} REQUIRE SSL", stack.db.name())).await;
        let verify = |mode: &str, ca: &TestCertificate| {
            at(&stack, stack.db.url(), &format!("ssl-mode={mode}&ssl-ca={}", ca.ca_file().display()))
        };

        let relay = verify("VERIFY_CA", &ours).start().await;
        assert_fast_path(&relay, &stack.db, member).await;
        doctor(&verify("VERIFY_CA", &ours)).await.finds("ok", "tls", "comes from ssl-ca");

        assert!(refusal(&verify("VERIFY_CA", &stranger)).await.contains("the authority that issued"));
        let by_name = doctor(&verify("VERIFY_IDENTITY", &ours)).await;
        assert!(by_name.finds("error", "tls", "not valid for name").contains("VERIFY_CA"));
    }
}

/// Changes the version's number alone. That spoils the signature, which nothing gets as far as checking.
fn make_version_1(certificate: &TestCertificate) {
    const VERSION_3: [u8; 5] = [0xa0, 3, 2, 1, 2];
    let pem = fs::read_to_string(certificate.certificate_file()).unwrap();
    let mut der =
        BASE64_STANDARD.decode(pem.lines().filter(|line| !line.starts_with('-')).collect::<String>()).unwrap();
    let field = der.windows(5).position(|bytes| bytes == VERSION_3).unwrap();
    der[field + 4] = 0;
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    let pem = format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n");
    fs::write(certificate.certificate_file(), pem).unwrap();
}

#[tokio::test]
async fn a_version_1_certificate_is_named_as_the_cause() {
    let old = TestCertificate::for_names(&["127.0.0.1"]);
    make_version_1(&old);
    let stack = stack_with(&old).await;
    let identity = format!("ssl-cert={}&ssl-key={}", old.certificate_file().display(), old.key_file().display());

    for (parameters, cause) in
        [("ssl-mode=PREFERRED", "the server has an X.509 version 1"), (&identity, "ssl-cert is an X.509 version 1")]
    {
        let command = at(&stack, stack.db.url(), parameters);
        let said = refusal(&command).await;
        assert!(said.contains(cause) && !said.contains("host name"), "{said}");
        assert!(doctor(&command).await.finds("error", "tls", cause).contains("issue it again"));
    }
}

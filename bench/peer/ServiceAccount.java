import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.File;
import java.io.IOException;
import java.net.Proxy;
import java.net.URI;
import java.security.GeneralSecurityException;
import java.security.KeyFactory;
import java.security.Signature;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Base64;
import java.util.Map;

/** Trades a service-account key for an access token. A run ends long before the token does. */
final class ServiceAccount {
    private final JsonNode key;

    ServiceAccount(File keyFile) throws IOException {
        key = Peer.JSON.readTree(keyFile);
    }

    String project() {
        return key.get("project_id").asText();
    }

    String accessToken() throws IOException, GeneralSecurityException {
        var request = URI.create(key.get("token_uri").asText()).toURL().openConnection(Proxy.NO_PROXY);
        request.setDoOutput(true);
        try (var form = request.getOutputStream()) {
            form.write(("grant_type=urn:ietf:params:oauth:grant-type:jwt-bearer&assertion=" + assertion()).getBytes(UTF_8));
        }
        return Peer.JSON.readTree(request.getInputStream()).get("access_token").asText();
    }

    private String assertion() throws IOException, GeneralSecurityException {
        long now = System.currentTimeMillis() / 1000;
        var header = Map.of("alg", "RS256", "typ", "JWT", "kid", key.get("private_key_id"));
        var claims = Map.of(
            "iss", key.get("client_email"),
            "aud", key.get("token_uri"),
            "scope", "https://www.googleapis.com/auth/firebase.messaging",
            "iat", now,
            "exp", now + 3600);
        String signed = encode(Peer.JSON.writeValueAsBytes(header)) + "." + encode(Peer.JSON.writeValueAsBytes(claims));
        byte[] der = Base64.getMimeDecoder().decode(key.get("private_key").asText().replaceAll("-----[A-Z ]+-----", ""));
        var signature = Signature.getInstance("SHA256withRSA");
        signature.initSign(KeyFactory.getInstance("RSA").generatePrivate(new PKCS8EncodedKeySpec(der)));
        signature.update(signed.getBytes(UTF_8));
        return signed + "." + encode(signature.sign());
    }

    private static String encode(byte[] bytes) {
        return Base64.getUrlEncoder().withoutPadding().encodeToString(bytes);
    }
}

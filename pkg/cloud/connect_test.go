package cloud_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cleat/cleat/pkg/cloud"
)

func TestCredentialsOutlastASilentServerAndAreRenewedAhead(t *testing.T) {
	for name, source := range map[string]struct {
		environment func(url, token string) map[string]string
		reply       string
	}{
		"IRSA": {
			func(url, token string) map[string]string {
				return map[string]string{"AWS_ENDPOINT_URL_STS": url, "AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": "arn:aws:iam::111122223333:role/Cleat"}
			},
			`<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>key</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>
			<SessionToken>dummy</SessionToken><Expiration>%s</Expiration></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`,
		},
		"Pod Identity": {
			func(url, token string) map[string]string {
				return map[string]string{"AWS_CONTAINER_CREDENTIALS_FULL_URI": url, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token}
			},
			`{"AccessKeyId": "key", "SecretAccessKey": "dummy", "Token": "dummy", "Expiration": "%s"}`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			var requests atomic.Int32
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if _, _ = io.Copy(io.Discard, r.Body); requests.Add(1) == 1 {
					<-r.Context().Done()
					return
				}
				fmt.Fprintf(w, source.reply, time.Now().Add(2*time.Minute).UTC().Format(time.RFC3339))
			}))
			defer server.Close()
			token := filepath.Join(t.TempDir(), "token")
			if err := os.WriteFile(token, []byte("dummy"), 0o600); err != nil {
				t.Fatal(err)
			}
			useOnly(t, server.URL, source.environment(server.URL, token))

			config, err := cloud.Connection{}.Load(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			for range 2 {
				if got, err := config.AWS.Credentials.Retrieve(t.Context()); err != nil || got.AccessKeyID != "key" {
					t.Fatalf("got the key %q and the error %v", got.AccessKeyID, err)
				}
			}
			if got := requests.Load(); got != 3 {
				t.Errorf("the server got %d requests, want the silent one, its retry and a renewal", got)
			}
		})
	}
}

// regionAsTyped must be cleaned for STS too, which refuses it as it is.
const regionAsTyped = " US-East-1\n"

// useOnly hides the machine's AWS settings, and points every endpoint at the test's server.
func useOnly(t *testing.T, url string, environment map[string]string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	environment["AWS_REGION"], environment["AWS_ENDPOINT_URL"], environment["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = regionAsTyped, url, url
	environment["AWS_CONFIG_FILE"], environment["AWS_SHARED_CREDENTIALS_FILE"] = os.DevNull, os.DevNull
	for name, value := range environment {
		t.Setenv(name, value)
	}
}
